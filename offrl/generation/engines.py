"""Opening a model folder with an engine."""

import logging
from pathlib import Path

from offrl.generation.decoding import Engine, Policy
from offrl.generation.tree_decoder import TreeDecoder
from offrl.generation.vllm_engine import VllmEngine
from offrl.models.card import Card
from offrl.models.hardware import Hardware

log = logging.getLogger(__name__)


def open_policy(path: Path, engine: Engine, hardware: Hardware) -> Policy:
    guide = Card.read(path).guide
    if engine.name == "vllm" and guide and guide.eta:
        log.info("vLLM cannot run a critic, so this ILQL model uses the tree decoder")
    elif engine.name == "vllm":
        return VllmEngine(path, hardware, engine)
    return TreeDecoder(path, hardware)
