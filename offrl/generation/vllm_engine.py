"""vLLM behind the policy protocol. It samples natively; beams come from our search over its log-probabilities."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from offrl.generation.decoding import Decoding, Prompt
from offrl.generation.search import Limits, beam_search
from offrl.models.card import Card
from offrl.models.hardware import Hardware
from offrl.models.language_model import positions_of, pretrained
from offrl.storage.stage import stable_seed
from offrl.tokens.chat import renderer_for
from offrl.tokens.tree import Ids, Row

_SPARE_LOGPROBS = 16
"""Asked for beyond a beam search's needs, in case markers are among the likeliest tokens."""
_GPU_SHARE = 0.8
_SHARED_GPU_SHARE = 0.3


class WorkerExtension:
    """Mixed into vLLM's workers."""

    def offrl_load_weights(self: Any, path: str) -> None:
        self.reload_weights(weights_path=path)
        # A reload leaves the prepared copy of a tied output layer stale.
        model = self.model_runner.get_model()
        if head := getattr(model, "lm_head", None):
            head.quant_method.process_weights_after_loading(head)


class _Frontier:
    def __init__(self, engine: "VllmEngine", prompts: list[Ids]) -> None:
        self._engine, self._rows = engine, prompts

    def best(self, count: int) -> tuple[Tensor, Tensor]:
        banned = self._engine.banned
        asked = min(count + min(len(banned), _SPARE_LOGPROBS), self._engine.vocabulary)
        logprobs, tokens = torch.full((len(self._rows), count), -torch.inf), torch.zeros(len(self._rows), count).long()
        for row, output in enumerate(self._engine.ask(self._rows, max_tokens=1, temperature=0, logprobs=asked)):
            found = [
                (entry.logprob, token) for token, entry in output.outputs[0].logprobs[0].items() if token not in banned
            ]
            values, ids = zip(*sorted(found, reverse=True)[:count], strict=True)
            logprobs[row, : len(ids)], tokens[row, : len(ids)] = torch.tensor(values), torch.tensor(ids)
        return logprobs, tokens

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        self._rows = [(*self._rows[p], token) for p, token in zip(parents.tolist(), tokens.tolist(), strict=True)]


class VllmEngine:
    def __init__(self, path: Path, hardware: Hardware, shares_device: bool = False, devices: int = 1) -> None:
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
        options: dict[str, Any] = {"gpu_memory_utilization": _SHARED_GPU_SHARE if shares_device else _GPU_SHARE}
        if not hardware.is_gpu:
            os.environ.update(TORCH_COMPILE_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
            options = {"gpu_memory_utilization": 0.1, "enforce_eager": True, "kv_cache_memory_bytes": 1 << 30}
            options["block_size"] = 32  # the cache shares whole blocks, and most prompts are shorter than its default
        if devices > 1:  # its own processes on this actor's GPUs, rather than more of Ray's
            options |= {"tensor_parallel_size": devices, "distributed_executor_backend": "mp"}
        import vllm

        config, markup = pretrained(AutoConfig, path), Card.read(path).markup
        self.renderer = renderer_for(pretrained(AutoTokenizer, path), markup, positions_of(config))
        self.vocabulary, self.banned = config.vocab_size, set(self.renderer.banned(config.vocab_size))
        self._sampling = vllm.SamplingParams
        self._llm = vllm.LLM(
            str(path),
            dtype=str(hardware.dtype).removeprefix("torch."),
            max_model_len=min(self.renderer.positions, 2 * (markup.window + markup.max_new_tokens)),
            generation_config="vllm",  # never the folder's sampling defaults
            enable_prefix_caching=True,
            max_logprobs=-1,
            worker_extension_cls=f"{__name__}.{WorkerExtension.__name__}",
            **options,
        )

    def ask(self, rows: Sequence[Ids], seeds: Sequence[int | None] | None = None, **sampling: Any) -> list[Any]:
        settings = [self._sampling(detokenize=False, seed=seed, **sampling) for seed in seeds or [None] * len(rows)]
        return list(self._llm.generate([{"prompt_token_ids": list(row)} for row in rows], settings, use_tqdm=False))

    def _search(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Ids]:
        limits = Limits(self.renderer.end, self.renderer.markup.max_new_tokens, torch.device("cpu"))
        rows = [prompt.tokens for prompt in prompts]
        if decoding.search == "beam":
            return beam_search(_Frontier(self, rows), len(rows), decoding.count, limits)
        sampled = decoding.search == "sample"
        outputs = self.ask(
            rows,
            [stable_seed(decoding.seed, prompt.id) for prompt in prompts] if sampled else None,
            n=decoding.count,
            temperature=decoding.temperature if sampled else 0,
            max_tokens=limits.length,
            stop_token_ids=[limits.end],
            logit_bias=dict.fromkeys(self.banned, -100.0),
        )
        return [tuple(reply.token_ids) for output in outputs for reply in output.outputs]

    def generate(self, prompts: Sequence[Prompt], decodings: Sequence[Decoding]) -> list[list[Ids]]:
        replies: list[list[Ids]] = [[] for _ in prompts]
        for decoding in decodings if prompts else ():
            for index, reply in enumerate(self._search(prompts, decoding)):
                replies[index // decoding.count].append(reply)
        return replies

    def logprobs(self, rows: Sequence[Row]) -> list[list[float]]:
        outputs = self.ask([row.prompt + row.reply for row in rows], max_tokens=1, temperature=0, prompt_logprobs=0)
        return [
            [
                found[token].logprob
                for found, token in zip(output.prompt_logprobs[len(row.prompt) :], row.reply, strict=True)
            ]
            for row, output in zip(rows, outputs, strict=True)
        ]

    def load_weights(self, path: Path) -> None:
        self._llm.collective_rpc("offrl_load_weights", args=(str(path),))
        self._llm.reset_prefix_cache()  # it holds keys and values from the old weights
