"""Greedy, sampled and beam search for a fixed number of seats, each of which holds one prompt.

No step changes a shape or reads a result, so a GPU can replay it as a graph. Each seat counts its own steps, so a new
prompt can take one while the others go on. A row is one hypothesis of one seat.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from offrl.core.storage.stage import stable_seed
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.decoding.vocabulary import Vocabulary
from offrl.models.tokens.packing import on_device
from offrl.models.tokens.tree import Ids

Choices = tuple[Tensor, Tensor]
"""The log-probabilities and ids of the tokens that may extend each row."""


@dataclass(frozen=True)
class SearchLimits:
    """Where a search must stop, and what it may sample."""

    end: int
    length: int
    device: torch.device
    top: int | None = None
    """Samples come from this many of the likeliest tokens."""

    def replies(self, tokens: Tensor) -> list[Ids]:
        return [tuple(row[: row.index(self.end) + 1] if self.end in row else row) for row in tokens.tolist()]


class Search(ABC):
    """The state of one kind of search. An empty seat counts as done."""

    def __init__(self, sampling: SamplingParams, seats: int, limits: SearchLimits) -> None:
        self.sampling = sampling
        self.limits = limits
        self.step = torch.zeros(seats, dtype=torch.long, device=limits.device)
        self.done = torch.ones(seats, dtype=torch.bool, device=limits.device)
        self.results = self.step.new_full((seats, sampling.count, limits.length), limits.end)
        self.scores = torch.full((seats, sampling.count), -torch.inf, device=limits.device)
        """Minus infinity for a row that has no hypothesis."""

    def admit(self, seats: Tensor, prompts: Sequence[Prompt]) -> None:
        self.step.index_fill_(0, seats, 0)
        self.done.index_fill_(0, seats, False)
        self.results.index_fill_(0, seats, self.limits.end)

    def live(self) -> Tensor:
        """[seats, count] which rows need a next token."""
        return (self.scores > -torch.inf) & ~self.done[:, None]

    def replies(self, seats: Tensor) -> list[list[Ids]]:
        found = self.limits.replies(self.results[seats].flatten(0, 1))
        return [found[start : start + self.sampling.count] for start in range(0, len(found), self.sampling.count)]

    @abstractmethod
    def choose(self, vocabulary: Vocabulary, logits: Tensor, rows: Tensor | slice) -> Choices: ...

    @abstractmethod
    def _extend(self, logprobs: Tensor, tokens: Tensor) -> tuple[Tensor | None, Tensor]: ...

    def advance(self, choices: Choices, rows: Tensor | slice) -> tuple[Tensor | None, Tensor]:
        """Takes the choices of `rows`. Returns [seats, count] each row's parent, unless none moves, and its token."""
        logprobs, tokens = choices
        if isinstance(rows, Tensor):
            shape = self.scores.numel(), tokens.shape[1]
            logprobs, tokens = (part.new_zeros(shape).index_copy_(0, rows, part) for part in choices)
        extended = self._extend(*(part.view(*self.scores.shape, -1) for part in (logprobs, tokens)))
        self.done |= self.step == self.limits.length - 1
        self.step += ~self.done
        return extended

    def _at_step(self, count: int) -> Tensor:
        return self.step[:, None, None].expand(-1, count, 1)


def nucleus(logits: Tensor, temperature: float, share: float) -> Tensor:
    """Keeps the fewest likeliest tokens that hold `share` of the probability (Holtzman et al. 2020)."""
    ordered = logits.sort(1, descending=True).values
    chances = (ordered.float() / temperature).softmax(1)
    kept = (chances.cumsum(1) - chances < share).sum(1, keepdim=True)
    return logits.masked_fill(logits < ordered.gather(1, kept - 1), -torch.inf)


class IndependentSearch(Search):
    """Greedy replies or samples, where no row affects another."""

    def __init__(self, sampling: SamplingParams, seats: int, limits: SearchLimits) -> None:
        super().__init__(sampling, seats, limits)
        self._uniforms = torch.ones_like(self.results, dtype=torch.float32)

    def admit(self, seats: Tensor, prompts: Sequence[Prompt]) -> None:
        super().admit(seats, prompts)
        self.scores.index_fill_(0, seats, 0)
        if self.sampling.search == "sample":
            uniforms = torch.empty(len(prompts), *self.results.shape[1:])
            generator = torch.Generator()
            for own, prompt in zip(uniforms, prompts, strict=True):
                own.uniform_(generator=generator.manual_seed(stable_seed(self.sampling.seed, prompt.id)))
            self._uniforms[seats] = on_device(1 - uniforms, seats.device)

    def choose(self, vocabulary: Vocabulary, logits: Tensor, rows: Tensor | slice) -> Choices:
        if self.sampling.search == "greedy":
            tokens = vocabulary.likeliest(logits)
        else:
            if self.limits.top:
                least = logits.gather(1, vocabulary.best(logits, self.limits.top)[1]).amin(1, keepdim=True)
                logits = logits.masked_fill(logits < least, -torch.inf)
            if self.sampling.top_p:
                logits = nucleus(logits, self.sampling.temperature, self.sampling.top_p)
            uniforms = self._uniforms.gather(2, self._at_step(self.sampling.count)).flatten(0, 1)[rows]
            tokens = vocabulary.draw(logits, uniforms, self.sampling.temperature)
        return torch.zeros_like(tokens, dtype=torch.float32), tokens

    def _extend(self, logprobs: Tensor, tokens: Tensor) -> tuple[None, Tensor]:
        place = self._at_step(self.sampling.count)
        tokens = tokens.where(self.live()[:, :, None], self.results.gather(2, place))
        self.results.scatter_(2, place, tokens)
        self.scores.masked_fill_(tokens[:, :, 0] == self.limits.end, -torch.inf)
        self.done |= ~self.live().any(1)
        return None, tokens[:, :, 0]


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Gathers from [seats, n, width] the rows that `index` [seats, m] names in each seat."""
    return rows.gather(1, index[:, :, None].expand(-1, -1, rows.shape[2]))


class BeamSearch(Search):
    """Each prompt's replies, best first: those of transformers' search with a length penalty of 1."""

    def __init__(self, sampling: SamplingParams, seats: int, limits: SearchLimits) -> None:
        super().__init__(sampling, seats, limits)
        self.width = 2 * sampling.count
        """Twice as many tokens as beams, so that enough go on even if every beam could end here."""
        self._running = self.results.clone()
        self._result_scores = self.scores.clone()

    def admit(self, seats: Tensor, prompts: Sequence[Prompt]) -> None:
        super().admit(seats, prompts)
        self._running.index_fill_(0, seats, self.limits.end)
        self._result_scores.index_fill_(0, seats, -torch.inf)
        self.scores.index_fill_(0, seats, -torch.inf)[:, 0].index_fill_(0, seats, 0)

    def choose(self, vocabulary: Vocabulary, logits: Tensor, rows: Tensor | slice) -> Choices:
        return vocabulary.best(logits, self.width)

    def _extend(self, logprobs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        beams = self.sampling.count
        length = self.step[:, None] + 1
        totals, picked = (self.scores[:, :, None] + logprobs).flatten(1).topk(self.width)
        parents = picked // logprobs.shape[2]
        tokens = tokens.flatten(1).gather(1, picked)
        running = take_rows(self._running, parents).scatter_(2, self._at_step(self.width), tokens[:, :, None])
        stops = (tokens == self.limits.end) | (length == self.limits.length)

        finishing = (totals / length).masked_fill(~stops | self.done[:, None], -torch.inf)[:, :beams]
        kept_scores, kept = torch.cat([self._result_scores, finishing], 1).sort(dim=1, descending=True, stable=True)
        self.results.copy_(take_rows(torch.cat([self.results, running[:, :beams]], 1), kept[:, :beams]))
        self._result_scores.copy_(kept_scores[:, :beams])

        scores, going = totals.masked_fill(stops, -torch.inf).topk(beams)
        self.scores.copy_(scores)
        self._running.copy_(take_rows(running, going))
        self.done |= (scores / length)[:, 0] <= self._result_scores[:, -1]
        return parents.gather(1, going), tokens.gather(1, going)


def search_for(sampling: SamplingParams, seats: int, limits: SearchLimits) -> Search:
    return (BeamSearch if sampling.search == "beam" else IndependentSearch)(sampling, seats, limits)


class Frontier(Protocol):
    """The live hypotheses of an engine that keeps its own cache. At the start there is one for each prompt."""

    def choose(self, search: Search, hypotheses: Tensor, rows: Tensor) -> Choices:
        """The choices for the search's `rows`, each of which is one of the frontier's `hypotheses`."""

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        """Hypothesis i becomes old hypothesis parents[i] followed by tokens[i]."""


def search_over(
    frontier: Frontier, prompts: Sequence[Prompt], sampling: SamplingParams, limits: SearchLimits
) -> list[list[Ids]]:
    """Each prompt's replies, with a seat for every prompt from the start."""
    search = search_for(sampling, len(prompts), limits)
    seats = torch.arange(len(prompts), device=limits.device)
    search.admit(seats, prompts)
    hypotheses = seats[:, None].repeat(1, sampling.count)
    rows = search.live().flatten().nonzero()[:, 0]
    while True:
        parents, tokens = search.advance(frontier.choose(search, hypotheses.flatten()[rows], rows), rows)
        rows = search.live().flatten().nonzero()[:, 0]
        if not len(rows):
            return search.replies(seats)
        hypotheses = hypotheses if parents is None else hypotheses.gather(1, parents)
        frontier.advance(hypotheses.flatten()[rows], tokens.flatten()[rows])
        hypotheses.view(-1)[rows] = torch.arange(len(rows), device=limits.device)
