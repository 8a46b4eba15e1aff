"""Our own engine: all the prompts of a batch decode together over one cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from offrl.generation.cursors import Cursor, FlatCursor, Prefill, TreeCursor
from offrl.generation.decoding_model import DecodingModel
from offrl.generation.interface import Prompt, SamplingParams
from offrl.generation.search import SearchLimits, beam_search, draw, unroll
from offrl.models.checksum import checksum
from offrl.models.hardware import Hardware, held_weights
from offrl.models.memory import in_halves
from offrl.models.network import ForwardRequest
from offrl.storage.stage import stable_seed
from offrl.tokens.tree import Ids, Sample, shared_length

_CPU_BYTES = 600 << 20
_GUIDED_TOP = 20
"""A critic's values mean little for tokens that the policy never takes, so samples come from this many."""


class _Frontier:
    def __init__(self, cursors: list[Cursor], logits: Callable[[list[Cursor]], Tensor], banned: Tensor) -> None:
        self._cursors = cursors
        self._logits = logits
        self._banned = banned

    def allowed(self) -> Tensor:
        return self._logits(self._cursors).index_fill_(1, self._banned, -torch.inf)

    def best(self, count: int) -> tuple[Tensor, Tensor]:
        logprobs = self._logits(self._cursors).log_softmax(1).index_fill_(1, self._banned, -torch.inf)
        values, tokens = logprobs.topk(min(count, logprobs.shape[1]))
        return values, tokens

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        for cursor in self._cursors:
            cursor.advance(parents, tokens)


class TreeDecoder:
    """The built-in inference engine, which computes each shared prefix once."""

    def __init__(self, path: Path, hardware: Hardware, cache_bytes: int | None = None) -> None:
        self._hardware = hardware
        self._cache_bytes = cache_bytes
        self.load_weights(path)

    def load_weights(self, path: Path) -> None:
        self._model = DecodingModel.load(path, self._hardware)
        self._models = self._model.trunks
        self.renderer = self._model.policy.renderer
        self._network = self._model.network
        self._limits = SearchLimits(
            self.renderer.end, self.renderer.prompt_format.max_new_tokens, self._hardware.device
        )

    def load_tensors(self, changed: Mapping[str, Tensor], start: Mapping[str, Tensor]) -> None:
        self._model.update(changed)

    def sleep(self) -> None:
        torch.cuda.empty_cache()

    def checksum(self) -> int:
        return checksum(held_weights(self._model.policy.lm))

    def logprobs(self, rows: Sequence[Sample]) -> list[list[float]]:
        return [
            row for pack, out in self._network.over([rows], ForwardRequest()) for row in pack.by_sample(out["logprobs"])
        ]

    def _logits(self, cursors: list[Cursor]) -> Tensor:
        return self._model.guided(cursors[0].logits(), cursors[-1].hidden)

    def _batches(self, prompts: Sequence[Prompt], width: int) -> Iterator[Sequence[Prompt]]:
        """Runs of prompts whose keys, values and logits fit the budget."""
        model = self._models[0]
        budget = self._cache_bytes or self._hardware.spare_bytes(_CPU_BYTES)
        config = model.lm.config.get_text_config()
        token = 2 * config.num_hidden_layers * config.hidden_size * self._hardware.dtype.itemsize
        hypothesis = token * self._limits.length + 8 * model.vocabulary
        start = used = 0
        for index, prompt in enumerate(prompts):
            shared = shared_length(prompts[index - 1].tokens, prompt.tokens) if index > start else 0
            # Twice for a prompt's tokens, since groups are padded and may repeat a trunk.
            used += len(self._models) * (2 * token * (len(prompt.tokens) - shared) + width * hypothesis)
            if used >= budget or index == len(prompts) - 1:
                yield prompts[start : index + 1]
                start = index + 1
                used = 0

    @torch.inference_mode()
    def generate(self, prompts: Sequence[Prompt], samplings: Sequence[SamplingParams]) -> list[list[Ids]]:
        batches = self._batches(prompts, max(sampling.count for sampling in samplings))
        return [found for batch in batches for found in in_halves(partial(self._decode, samplings), batch, "prompt")]

    def _decode(self, samplings: Sequence[SamplingParams], batch: Sequence[Prompt]) -> list[list[Ids]]:
        tokens = [prompt.tokens for prompt in batch]
        prefills = [None if model.flat else Prefill.run(model.lm, tokens) for model in self._models]
        found: list[list[Ids]] = [[] for _ in batch]
        for sampling in samplings:
            slots = len(batch) * sampling.count * self._limits.length
            cursors: list[Cursor] = [
                TreeCursor(model.lm, prefill, slots) if prefill else FlatCursor(model.lm, tokens)
                for model, prefill in zip(self._models, prefills, strict=True)
            ]
            for index, reply in enumerate(
                self._search(_Frontier(cursors, self._logits, self._model.banned), batch, sampling)
            ):
                found[index // sampling.count].append(reply)
        return found

    def _search(self, frontier: _Frontier, prompts: Sequence[Prompt], sampling: SamplingParams) -> list[Ids]:
        limits = self._limits
        shape = (len(prompts), sampling.count)
        if sampling.search == "beam":
            return beam_search(frontier, *shape, limits)
        if sampling.search == "greedy":
            return unroll(
                frontier, lambda _, live: frontier.allowed().argmax(1)[:, None].expand_as(live), shape, limits
            )
        generators = (torch.Generator().manual_seed(stable_seed(sampling.seed, prompt.id)) for prompt in prompts)
        uniforms = torch.cat([1 - torch.rand(sampling.count, limits.length, generator=g) for g in generators])
        uniforms = uniforms.to(limits.device)

        def sample(step: int, live: Tensor) -> Tensor:
            logits = frontier.allowed().div_(sampling.temperature)
            if self._model.critic:
                logits.masked_fill_(logits < logits.topk(_GUIDED_TOP).values[:, -1:], -torch.inf)
            return draw(logits, uniforms[live, step])

        return unroll(frontier, sample, shape, limits)
