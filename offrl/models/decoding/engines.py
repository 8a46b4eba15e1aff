"""Opening a model folder with an engine."""

import gc
import logging
from pathlib import Path
from statistics import fmean

import torch

from offrl.models.decoding.interface import TREE, EngineConfig, InferenceEngine, logprob_tolerance
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.decoding.vllm_engine import VllmEngine
from offrl.models.hardware import Hardware
from offrl.models.hub import adapter_base
from offrl.models.language_model import stock_logprobs
from offrl.models.metadata import ModelMetadata
from offrl.models.tokens.tree import Sample

log = logging.getLogger(__name__)
_PROBE = "Thank you for waiting. How can I help you today?"
_running: list[VllmEngine] = []
"""This process's vLLM, if it has one. It takes minutes to start on a GPU, and seconds to load other weights."""


def open_engine(
    source: Path | str, config: EngineConfig, hardware: Hardware, metadata: ModelMetadata | None = None
) -> InferenceEngine:
    """Opens a model, reusing this process's vLLM if it can. Engines opened earlier must no longer be used.

    `metadata` takes the place of a folder's own. With it, `source` may be a hub's name.
    """
    if config.kind == TREE:
        return TreeDecoder(source, hardware, metadata=metadata)
    path = Path(source)
    if adapter_base(source) or (metadata or ModelMetadata.read(path)).is_guided:
        log.info(
            "%s cannot run a critic or an unmerged adapter, so this model uses the tree decoder", config.kind.label
        )
        return TreeDecoder(source, hardware, metadata=metadata)
    may_reuse = _running and not metadata and _running[0].can_run(path, hardware, config)
    if may_reuse and _goes_on_to(_running[0], path, hardware):
        return _running[0]
    if _running:
        _running.pop().close()
    gc.collect()  # an old engine that ended later would take the new one's process groups with it
    log.info("Starting vLLM")
    _running.append(VllmEngine(source, hardware, config, metadata))
    return _running[0]


def _goes_on_to(engine: VllmEngine, path: Path, hardware: Hardware) -> bool:
    """Loads new weights and checks them against transformers, as vLLM silently misloads some architectures."""
    before = engine.checksum() if engine.source != path else None
    engine.load_weights(path)
    has_changed = engine.checksum() != before  # the models of one job may be closer than the tolerance
    return has_changed and agrees_with_transformers(engine, path, hardware)


def agrees_with_transformers(engine: InferenceEngine, path: Path, hardware: Hardware) -> bool:
    tokens = engine.renderer.encode(_PROBE)
    probe = Sample(tokens[:1], tokens[1:8])
    pairs = zip(engine.logprobs([probe])[0], stock_logprobs(path, probe), strict=True)
    gap = fmean(abs(found - expected) for found, expected in pairs)
    return gap <= logprob_tolerance(hardware.dtype == torch.float32)
