"""Opening a model folder with an engine."""

import logging
from pathlib import Path

from offrl.generation.interface import TREE, EngineConfig, InferenceEngine
from offrl.generation.tree_decoder import TreeDecoder
from offrl.generation.vllm_engine import VllmEngine
from offrl.models.hardware import Hardware
from offrl.models.metadata import ModelMetadata

log = logging.getLogger(__name__)
_running: list[VllmEngine] = []
"""This process's vLLM, if it has one. It takes minutes to start on a GPU, and seconds to load other weights."""


def open_engine(path: Path, config: EngineConfig, hardware: Hardware) -> InferenceEngine:
    """Any engine that this process opened before must no longer be used."""
    if config.kind == TREE:
        return TreeDecoder(path, hardware)
    if ModelMetadata.read(path).is_guided and not config.kind.runs_critics:
        log.info("%s cannot run a critic, so this ILQL model uses the tree decoder", config.kind.label)
        return TreeDecoder(path, hardware)
    if _running and _running[0].can_run(path, hardware, config):
        _running[0].load_weights(path)
    else:
        _running.clear()
        log.info("Starting vLLM")
        _running.append(VllmEngine(path, hardware, config))
    return _running[0]
