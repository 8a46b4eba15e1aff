"""What `offrl doctor` tries on one node. Each check returns what it found, or raises."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.models import fast_paths
from offrl.models.decoding.engines import agrees_with_transformers
from offrl.models.decoding.interface import VLLM, EngineConfig, InferenceEngine, Prompt, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.decoding.vllm_engine import VllmEngine
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.memory import pack_budget
from offrl.models.network import Network
from offrl.pipeline.rehearsal.random_inputs import (
    PROMPT_FORMAT,
    Likelihood,
    random_dialogues,
    random_encoder,
    random_policy,
    text_pairs,
)
from offrl.pipeline.resources import vllm_runs_on_cpu
from offrl.rewards.bertscore import BertScore
from offrl.rewards.encoders import Encoder
from offrl.training.backend import Optimisation, TorchBackend
from offrl.training.learner import Learner

_STORE_BYTES = 32 << 20


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    name: str
    text: str
    failed: bool = False


def tried(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, check())
    except Exception as error:  # finding any library's fault is its purpose
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return Finding(name, " ".join(cause.split())[:400], failed=True)


def _seconds(work: Callable[[], Any]) -> float:
    """Times a second call, since the first compiles and checks kernels."""
    work()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _driver(device: DeviceSpec) -> str:
    if not device.uses_cuda:
        if shutil.which("nvidia-smi") and not subprocess.run(["nvidia-smi"], capture_output=True).returncode:
            replace(device, holds_gpu=True).check("This machine")
        return f"no GPU, so the checks run on the CPU, with torch {torch.__version__}"
    hardware = device.open()
    about = torch.cuda.get_device_properties(hardware.device)
    return f"{about.name}, {about.total_memory / 1e9:.0f} GB, with CUDA {torch.version.cuda}"


class _Stages:
    """A job's stages on random models: of distilGPT2's size on a GPU, and far smaller on a CPU."""

    def __init__(self, hardware: Hardware, folder: Path) -> None:
        self._hardware = hardware
        heads, layers, vocabulary = (12, 6, 50_000) if hardware.is_gpu else (2, 2, 1000)
        shape = {"hidden_size": 64 * heads, "intermediate_size": 256 * heads, "num_attention_heads": heads}
        shape |= {"num_hidden_layers": layers, "vocab_size": vocabulary}
        self._policy = random_policy(transformers.LlamaConfig(num_key_value_heads=heads // 2, **shape), folder)
        self._encoder = Encoder(str(random_encoder(transformers.RobertaConfig(**shape), folder / "encoder")), layers, 0)
        self._dialogues = random_dialogues(32, vocabulary) if hardware.is_gpu else random_dialogues(1, vocabulary, 2)
        self.size = f"random models with {layers} layers of width {64 * heads}"

    def training(self) -> str:
        model = LanguageModel.load(self._policy, PROMPT_FORMAT, replace(self._hardware, dtype=torch.float32))
        network = Network(model.lm, model.flat)
        backend = TorchBackend(network, Optimisation(1e-6), self._hardware)
        learner = Learner(network, Likelihood(), backend, self._hardware.device, pack_budget(model.lm, training=True))
        rates = [learner.step(self._dialogues, 1e-6, 0)["tokens_per_second"] for _ in range(2)]
        return f"{rates[-1]:,.0f} tokens a second"

    def _turns_a_second(self, engine: InferenceEngine, search: str) -> str:
        turns = (turn for dialogue in self._dialogues for turn in dialogue)
        prompts = [Prompt(str(number), turn[0].prompt) for number, turn in enumerate(turns)]
        seconds = _seconds(partial(engine.generate, prompts, [SamplingParams(search, 5)]))
        return f"{len(prompts) / seconds:,.1f} turns of five {search}s a second"

    def decoding(self) -> str:
        decoder = TreeDecoder(self._policy, self._hardware)
        return "; ".join(self._turns_a_second(decoder, search) for search in ("beam", "sample"))

    def scoring(self) -> str:
        pairs = text_pairs(self._dialogues)
        metric = BertScore(self._encoder, self._hardware)
        metric([(f"4 {candidate}", f"4 {gold}") for candidate, gold in pairs])  # other texts, or they would be cached
        began = time.perf_counter()
        metric(pairs)
        return f"{len(pairs) / (time.perf_counter() - began):,.0f} pairs a second"

    def vllm(self) -> str:
        if not find_spec("vllm") or not (self._hardware.is_gpu or vllm_runs_on_cpu()):
            return "not installed for this device, so jobs use the tree decoder"
        torch.cuda.empty_cache()
        engine = VllmEngine(self._policy, self._hardware, EngineConfig(VLLM, shares_device=True))
        if not agrees_with_transformers(engine, self._policy, self._hardware):
            raise UserError("its log-probabilities differ from transformers'")
        return self._turns_a_second(engine, "sample")


def _fast_paths() -> Iterator[Finding]:
    for name in dict.fromkeys(name for name, _ in fast_paths.outcomes):
        faults = [fault for (other, _), fault in fast_paths.outcomes.items() if other == name and fault]
        yield Finding(name, faults[0] if faults else "equals the plain path", bool(faults))


def _store(folder: Folder) -> str:
    content = os.urandom(_STORE_BYTES)
    began = time.perf_counter()
    with folder.probe(content) as name:
        written = time.perf_counter()
        if folder.read(name) != content:
            raise UserError(f"{folder} gave back other bytes than it was given.")
        rates = [_STORE_BYTES / 1e6 / seconds for seconds in (written - began, time.perf_counter() - written)]
    return f"{folder} writes {rates[0]:,.0f} and reads {rates[1]:,.0f} MB a second"


def check_node(device: DeviceSpec, store: Folder) -> list[Finding]:
    findings = [tried("driver", partial(_driver, device))]
    if findings[0].failed:
        return findings
    device.prepare_worker()
    with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
        stages = _Stages(device.open(), Path(scratch))
        findings.append(Finding("timed on", stages.size))
        findings += [tried(check.__name__, check) for check in (stages.training, stages.decoding, stages.scoring)]
        findings += [*_fast_paths(), tried("vLLM", stages.vllm)]
    return [*findings, tried("store", partial(_store, store))]
