"""vLLM behind the policy protocol. It samples natively; beams come from our search over its log-probabilities."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from offrl.core.errors import UserError
from offrl.core.storage.stage import stable_seed
from offrl.models.decoding.interface import EngineConfig, Prompt, SamplingParams
from offrl.models.decoding.search import Choices, Search, SearchLimits, search_over
from offrl.models.decoding.vllm_worker import WorkerExtension
from offrl.models.hardware import Hardware
from offrl.models.hub import name_and_revision, trusts_remote_code
from offrl.models.language_model import positions_of, require_loadable
from offrl.models.loading import load_config, load_tokenizer
from offrl.models.memory import vllm_share
from offrl.models.metadata import ModelMetadata
from offrl.models.stock_layers import parameter_count
from offrl.models.tokens.chat import renderer_for
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import Ids, Sample

_ON_A_CPU = {
    "gpu_memory_utilization": 0.1,
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 30,
    "block_size": 32,  # the cache shares whole blocks, and most prompts are shorter than its default
    "enable_chunked_prefill": False,  # a seeded request whose prompt is split would crash it
}


class _Frontier:
    """The live hypotheses of a beam search, each as a whole prompt for vLLM's prefix cache to match."""

    def __init__(self, engine: "VllmEngine", prompts: list[Ids]) -> None:
        self._engine = engine
        self._rows = prompts

    def choose(self, search: Search, hypotheses: Tensor, rows: Tensor) -> Choices:
        count = 2 * search.sampling.count
        asked = min(count + 1, self._engine.vocabulary)  # one may stand for the banned tokens
        logprobs = torch.full((len(self._rows), count), -torch.inf)
        tokens = torch.zeros(len(self._rows), count, dtype=torch.long)
        for row, output in enumerate(self._engine.ask(self._rows, max_tokens=1, temperature=0, logprobs=asked)):
            entries = output.outputs[0].logprobs[0].items()
            allowed = [(entry.logprob, token) for token, entry in entries if token not in self._engine.banned]
            values, ids = zip(*sorted(allowed, reverse=True)[:count], strict=True)
            logprobs[row, : len(ids)] = torch.tensor(values)
            tokens[row, : len(ids)] = torch.tensor(ids)
        return logprobs[hypotheses], tokens[hypotheses]

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        self._rows = [(*self._rows[p], token) for p, token in zip(parents.tolist(), tokens.tolist(), strict=True)]


def launch_options(
    config: Any, length: int, hardware: Hardware, engine: EngineConfig, gpu_bytes: int
) -> dict[str, Any]:
    """The arguments of `vllm.LLM`. `length` is that of the longest prompt and reply."""
    options: dict[str, Any] = {
        "dtype": str(hardware.dtype).removeprefix("torch."),
        "max_model_len": length,
        "generation_config": "vllm",  # never the folder's sampling defaults
        "enable_prefix_caching": True,
        "trust_remote_code": trusts_remote_code(),
        "max_logprobs": 2 * engine.beams + 1,  # its warm-up reserves memory for this many
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
    }
    if hardware.is_gpu:
        weights = parameter_count(config) * hardware.dtype.itemsize // engine.devices
        options["gpu_memory_utilization"] = engine.memory or vllm_share(weights, gpu_bytes, engine.shares_device)
        options["enable_sleep_mode"] = engine.sleeps
    else:
        options |= _ON_A_CPU
    if engine.devices > 1:  # its own processes on this actor's GPUs, rather than more of Ray's
        options |= {"tensor_parallel_size": engine.devices, "distributed_executor_backend": "mp"}
    options |= engine.options
    # In bf16, the two likeliest tokens often tie.
    options["hf_overrides"] = {"head_dtype": "float32", **engine.options.get("hf_overrides", {})}
    return options


def _architecture(config: Any) -> dict[str, Any]:
    """All of a config but what differs among the models of one job."""
    described: dict[str, Any] = config.to_dict()
    for part in (described, *(value for value in described.values() if isinstance(value, dict))):
        for key in ("vocab_size", "vocab_size_per_layer_input", "dtype", "_name_or_path", "initializer_range"):
            part.pop(key, None)
    return described


def _described(path: Path | str, metadata: ModelMetadata | None = None) -> tuple[Any, PromptFormat]:
    return load_config(path), (metadata or ModelMetadata.read(Path(path))).prompt_format


def _of_tokens(found: Sequence[Any], tokens: Sequence[int]) -> list[float]:
    return [entries[token].logprob for entries, token in zip(found, tokens, strict=True)]


class VllmEngine:
    """A model folder served by vLLM inside this process. It can go on to any like it with no larger a vocabulary."""

    def __init__(
        self, path: Path | str, hardware: Hardware, engine: EngineConfig, metadata: ModelMetadata | None = None
    ) -> None:
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # an engine never spans nodes
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # CUDA is open here, so a fork could not use it
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it needs nvcc, and serves only top-k and top-p
        if not hardware.is_gpu:
            os.environ.update(TORCH_COMPILE_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
        import vllm
        from vllm.distributed import destroy_model_parallel

        destroy_model_parallel()  # it would keep the groups of an earlier engine, which may not suit this one
        config, prompt_format = _described(path, metadata)
        require_loadable(path)
        self._config = config
        self._setup = hardware, engine
        self._lengths = prompt_format.window, prompt_format.max_new_tokens
        self._rows: int = config.get_text_config().vocab_size
        self._asleep: set[str] = set()
        self._sampled: dict[Sample, list[float]] = {}
        """With `keeps_logprobs`, those of the last call's samples."""
        self._sampling = vllm.SamplingParams
        length = min(positions_of(config), 2 * sum(self._lengths))
        gpu_bytes = torch.cuda.mem_get_info(hardware.device)[1] if hardware.is_gpu else 0
        name, revision = name_and_revision(path)
        options = {"revision": revision} | launch_options(config, length, hardware, engine, gpu_bytes)
        try:
            self._llm = vllm.LLM(str(name), **options)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"vLLM cannot start: {error} Check compute.vllm and compute.vllm_memory, or set compute.engine=tree."
            ) from error
        self._read_vocabulary(path, metadata)

    def _read_vocabulary(self, path: Path | str, metadata: ModelMetadata | None = None) -> None:
        self.source = path
        config, prompt_format = _described(path, metadata)
        self.renderer = renderer_for(load_tokenizer(path), prompt_format, positions_of(config))
        self.vocabulary: int = config.get_text_config().vocab_size
        self.banned = set(self.renderer.banned(self.vocabulary))
        self._llm.collective_rpc("offrl_set_vocabulary", args=(self.vocabulary, sorted(self.banned)))
        self._bias = {min(self.banned): -100.0} if self.banned else {}

    def can_run(self, path: Path, hardware: Hardware, engine: EngineConfig) -> bool:
        own_hardware, own = self._setup
        config, prompt_format = _described(path)
        return (
            (hardware, replace(engine, beams=own.beams)) == (own_hardware, own)
            and engine.beams <= own.beams
            and (prompt_format.window, prompt_format.max_new_tokens) == self._lengths
            and config.get_text_config().vocab_size <= self._rows
            and _architecture(config) == _architecture(self._config)
        )

    def ask(self, rows: Sequence[Ids], seeds: Sequence[int | None] | None = None, **sampling: Any) -> list[Any]:
        settings = [self._sampling(detokenize=False, seed=seed, **sampling) for seed in seeds or [None] * len(rows)]
        return self._generate(rows, settings)

    def _generate(self, rows: Sequence[Ids], settings: list[Any]) -> list[Any]:
        return list(self._llm.generate([{"prompt_token_ids": list(row)} for row in rows], settings, use_tqdm=False))

    def _search(self, prompts: Sequence[Prompt], sampling: SamplingParams) -> list[Ids]:
        limits = SearchLimits(self.renderer.end, self.renderer.prompt_format.max_new_tokens, torch.device("cpu"))
        rows = [prompt.tokens for prompt in prompts]
        if sampling.search == "beam":
            return list(chain.from_iterable(search_over(_Frontier(self, rows), prompts, sampling, limits)))
        sampled = sampling.search == "sample"
        outputs = self.ask(
            rows,
            [stable_seed(sampling.seed, prompt.id) for prompt in prompts] if sampled else None,
            n=sampling.count,
            temperature=sampling.temperature if sampled else 0,
            top_p=sampling.top_p or 1.0,
            max_tokens=limits.length,
            stop_token_ids=[limits.end],
            logit_bias=self._bias,
            logprobs=0 if self._setup[1].keeps_logprobs else None,
        )
        self._sampled = {
            Sample(row, tuple(reply.token_ids)): _of_tokens(reply.logprobs, reply.token_ids)
            for row, output in zip(rows, outputs, strict=True)
            for reply in output.outputs
            if reply.logprobs
        }
        replies = [tuple(reply.token_ids) for output in outputs for reply in output.outputs]
        if not all(map(self.banned.isdisjoint, replies)):
            raise UserError("vLLM wrote a marker inside a reply. Use vLLM 0.32, or set compute.engine=tree.")
        return replies

    def generate(self, prompts: Sequence[Prompt], samplings: Sequence[SamplingParams]) -> list[list[Ids]]:
        replies: list[list[Ids]] = [[] for _ in prompts]
        if not prompts:
            return replies
        for sampling in samplings:
            for index, reply in enumerate(self._search(prompts, sampling)):
                replies[index // sampling.count].append(reply)
        return replies

    def logprobs(self, rows: Sequence[Sample]) -> list[list[float]]:
        """Each reply token's log-probability. vLLM must write a token, so the last is asked for as that one."""
        missing = [row for row in rows if Sample(row.prompt, row.reply) not in self._sampled]
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0, "detokenize": False}
        settings = [self._sampling(logprob_token_ids=[row.reply[-1]], **options) for row in missing]
        outputs = self._generate([row.inputs for row in missing], settings) if missing else []
        asked = {
            row: _of_tokens([*output.prompt_logprobs[len(row.prompt) :], *output.outputs[0].logprobs], row.reply)
            for row, output in zip(missing, outputs, strict=True)
        }
        return [asked.get(row) or self._sampled[Sample(row.prompt, row.reply)] for row in rows]

    def load_weights(self, path: Path) -> None:
        self._read_vocabulary(path)
        self._reload(str(path))

    def load_tensors(self, changed: Mapping[str, Tensor], start: Mapping[str, Tensor]) -> None:
        """Reloads every weight, since vLLM fuses some layers as it loads."""
        weights = {**start, **changed}
        if self._setup[1].devices == 1:
            self._reload(weights)
            return
        # As an argument they would be copied to each of its workers. Files are mapped, and so held once.
        with tempfile.TemporaryDirectory(prefix="offrl-") as folder:
            for number, (name, value) in enumerate(weights.items()):
                save_file({name: value.contiguous()}, Path(folder, f"model-{number}.safetensors"))
            self._reload(folder)

    def _wake_weights(self) -> None:
        if "weights" in self._asleep:
            self._llm.wake_up(["weights"])
            self._asleep.remove("weights")

    def _wake(self) -> None:
        if self._asleep:
            self._llm.wake_up()
        self._asleep = set()

    def _reload(self, weights: str | dict[str, Tensor]) -> None:
        """Loads weights, and wakes the cache last, since loading needs room."""
        self._wake_weights()
        self._llm.collective_rpc("offrl_load_weights", args=(weights, self.vocabulary, self._rows))
        self._wake()
        self._sampled = {}
        self._llm.reset_prefix_cache()  # it holds keys and values from the old weights

    def sleep(self) -> None:
        """Moves the weights to host memory, where they are kept so that a sync that loads nothing still shows."""
        if not self._asleep:
            self._llm.sleep(level=1)
            self._asleep = {"weights", "kv_cache"}

    def checksum(self) -> int:
        self._wake_weights()
        return hash(tuple(self._llm.collective_rpc("offrl_checksum")))

    def close(self) -> None:
        """Shuts vLLM down. Until then it hides its objects from the garbage collector, and so keeps its memory."""
        self._wake()  # its allocator cannot free memory that it has unmapped
        self._llm.llm_engine.engine_core.shutdown()
