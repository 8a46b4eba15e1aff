"""Greedy, sampled and beam decoding over any engine's next-token scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from offrl.tokens.tree import Ids


class Frontier(Protocol):
    """The live hypotheses, ordered by prompt. At the start there is one for each prompt, with no tokens yet."""

    def best(self, count: int) -> tuple[Tensor, Tensor]:
        """Log-probabilities and ids [M, count] of the likeliest next tokens that a reply may hold."""

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        """Hypothesis i becomes old hypothesis parents[i] followed by tokens[i]."""


@dataclass(frozen=True)
class SearchLimits:
    """Where a search must stop."""

    end: int
    length: int
    device: torch.device

    def prunes_after(self, step: int) -> bool:
        """Dropping finished hypotheses makes the host wait for a GPU, so there it is done seldom."""
        return self.device.type == "cpu" or step % 8 == 7

    def replies(self, tokens: Tensor) -> list[Ids]:
        return [tuple(row[: row.index(self.end) + 1] if self.end in row else row) for row in tokens.tolist()]


def draw(logits: Tensor, uniforms: Tensor) -> Tensor:
    """A token for each of `uniforms` [M, n], which lie in (0, 1]. A row's draws owe nothing to its neighbours."""
    cumulative = logits.softmax(1).cumsum_(1)
    return torch.searchsorted(cumulative, uniforms * cumulative[:, -1:])


def unroll(
    frontier: Frontier, choose: Callable[[int, Tensor], Tensor], shape: tuple[int, int], limits: SearchLimits
) -> list[Ids]:
    """Independent replies for `shape`, which is (prompts, count).

    `choose` maps the step and each hypothesis's replies [M, n] to their next tokens [M, n].
    """
    live = torch.arange(shape[0] * shape[1], device=limits.device)
    tokens = live.new_full((len(live), limits.length), limits.end)
    parents = live // shape[1]
    ended = torch.zeros_like(live, dtype=torch.bool)
    for step in range(limits.length):
        chosen = choose(step, live.view(shape) if step == 0 else live[:, None]).flatten()
        tokens[live, step] = chosen
        ended |= chosen == limits.end
        if limits.prunes_after(step):
            parents, chosen, live, ended = (part[~ended] for part in (parents, chosen, live, ended))
        if not len(live) or step == limits.length - 1:
            break
        frontier.advance(parents, chosen)
        parents = torch.arange(len(live), device=limits.device)
    return limits.replies(tokens)


def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows.take_along_dim(index[:, :, None], 1)


def beam_search(frontier: Frontier, prompts: int, beams: int, limits: SearchLimits) -> list[Ids]:
    """Each prompt's `beams` replies, best first: those of transformers' search with a length penalty of 1."""
    live = torch.arange(prompts, device=limits.device)
    results = live.new_full((prompts, beams, limits.length), limits.end)
    result_scores = torch.full((prompts, beams), -torch.inf, device=limits.device)
    running = results[:, :1].clone()
    scores = torch.zeros(prompts, 1, device=limits.device)
    settled = torch.zeros(prompts, 1, dtype=torch.bool, device=limits.device)
    for step in range(limits.length):
        # Twice as many as needed, so that enough go on even if every beam could end here.
        logprobs, tokens = (part.view(len(live), running.shape[1], -1) for part in frontier.best(2 * beams))
        totals, picked = (scores[:, :, None] + logprobs).flatten(1).topk(2 * beams)
        parents = picked // logprobs.shape[2]
        tokens = tokens.flatten(1).gather(1, picked)
        first = torch.arange(len(live), device=limits.device)[:, None] * running.shape[1]
        running = _take(running, parents)
        running[:, :, step] = tokens
        stops = (tokens == limits.end) | (step == limits.length - 1)

        finishing = (totals / (step + 1)).masked_fill(~stops | settled, -torch.inf)[:, :beams]
        kept_scores, kept = torch.cat([result_scores[live], finishing], 1).topk(beams)
        results[live] = _take(torch.cat([results[live], running[:, :beams]], 1), kept)
        result_scores[live] = kept_scores

        scores, going = totals.masked_fill(stops, -torch.inf).topk(beams)
        running = _take(running, going)
        parents = first + parents.gather(1, going)
        tokens = tokens.gather(1, going)
        settled |= scores[:, :1] / (step + 1) <= kept_scores[:, -1:]
        if limits.prunes_after(step):
            state = (live, scores, running, parents, tokens, settled)
            live, scores, running, parents, tokens, settled = (part[~settled[:, 0]] for part in state)
        if not len(live) or step == limits.length - 1:
            break
        frontier.advance(parents.flatten(), tokens.flatten())
    return limits.replies(results.flatten(0, 1))
