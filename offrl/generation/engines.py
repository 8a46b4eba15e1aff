"""Opening a model folder with an engine."""

import logging
from pathlib import Path

from offrl.generation.interface import TREE, EngineConfig, InferenceEngine
from offrl.generation.tree_decoder import TreeDecoder
from offrl.generation.vllm_engine import VllmEngine
from offrl.models.hardware import Hardware
from offrl.models.metadata import ModelMetadata

log = logging.getLogger(__name__)


def open_engine(path: Path, config: EngineConfig, hardware: Hardware) -> InferenceEngine:
    if config.kind == TREE:
        return TreeDecoder(path, hardware)
    guide = ModelMetadata.read(path).guide
    if guide and guide.eta and not config.kind.runs_critics:
        log.info("%s cannot run a critic, so this ILQL model uses the tree decoder", config.kind.label)
        return TreeDecoder(path, hardware)
    return VllmEngine(path, hardware, config)
