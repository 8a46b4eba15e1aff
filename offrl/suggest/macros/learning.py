"""Training a ranker on the picks in the logs. It takes minutes on one core, so it needs no workers."""

import copy
import logging
import math
import random
from collections.abc import Iterable, Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from offrl.core.batching import batches
from offrl.core.config.macros import Macro
from offrl.core.errors import UserError
from offrl.data.dialogue import Dialogue
from offrl.suggest.macros.features import TurnFeatures, macro_bag
from offrl.suggest.macros.picks import Pick, as_logged, picks_of, placeholder_sources
from offrl.suggest.macros.ranker import MacroNetwork, MacroRanker

log = logging.getLogger(__name__)
MOST_OFFERS = 5_000_000
"""Turns times the macros that suit each. Their features are held in memory."""
EPOCHS = 8
BATCH = 64
WORD_RATE = 0.06
RATE = 2e-3
_FEWEST_STEPS = 100
"""In an epoch. A small log is gone through several times."""


class _Turns:
    """Picks, as the network takes them."""

    def __init__(self, picks: Sequence[Pick], macros: Sequence[Macro], ranker: MacroRanker) -> None:
        place = {id(macro): index for index, macro in enumerate(macros)}
        self._network = ranker.network
        self._bags = list(map(macro_bag, macros))
        self._ids = ranker.ids(macros)
        self._features = [TurnFeatures.of(pick.before, pick.dialogue.fields, pick.offered) for pick in picks]
        self._offered = [[place[id(macro)] for macro in pick.offered] for pick in picks]
        self._targets = torch.tensor([1 + pick.offered.index(pick.macro) if pick.macro else 0 for pick in picks])

    def __len__(self) -> int:
        return len(self._features)

    def losses(self, indices: Sequence[int]) -> Tensor:
        features = [self._features[index] for index in indices]
        logits = self._network(features, [self._offered[index] for index in indices], self._bags, self._ids)
        return F.cross_entropy(logits, self._targets[list(indices)], reduction="none")

    @torch.no_grad()
    def mean_loss(self) -> float:
        self._network.eval()
        return sum(float(self.losses(part).sum()) for part in batches(range(len(self)), 512)) / max(1, len(self))


def _picks(dialogues: Iterable[Dialogue], macros: Sequence[Macro]) -> list[Pick]:
    picks: list[Pick] = []
    offers = 0
    for pick in (pick for dialogue in dialogues for pick in picks_of(dialogue, macros)):
        offers += len(pick.offered)
        if offers > MOST_OFFERS:
            log.warning("The macros' ranker reads only the first %s turns of a split", f"{len(picks):,}")
            break
        picks.append(pick)
    return as_logged(picks)


def learn_macros(train: Iterable[Dialogue], dev: Iterable[Dialogue], macros: Sequence[Macro], seed: int) -> MacroRanker:
    """Keeps the epoch with the lowest dev loss."""
    picks = _picks(train, macros)
    picked = dict.fromkeys(pick.macro.name for pick in picks if pick.macro)
    if not picked:
        raise UserError(
            "suggest.macros: no training reply is one of these macros. A reply counts if it has the macro's very text, "
            "or its id under the key `macro`."
        )
    torch.manual_seed(seed)
    network = MacroNetwork(len(picked))
    ranker = MacroRanker(network, {name: row for row, name in enumerate(picked, 1)}, placeholder_sources(picks))
    turns = _Turns(picks, macros, ranker)
    held_out = _Turns(_picks(dev, macros), macros, ranker)
    words = torch.optim.Adagrad(network.words.parameters(), WORD_RATE)
    rest = torch.optim.AdamW([*network.turn.parameters(), *network.ids.parameters()], RATE)
    draw = random.Random(seed)
    steps = max(_FEWEST_STEPS, len(turns) // BATCH)
    order = (index for _ in range(EPOCHS * steps * BATCH) for index in draw.sample(range(len(turns)), len(turns)))
    best = math.inf, network.state_dict()
    for epoch in range(EPOCHS):
        network.train()
        for optimiser, rate in ((words, WORD_RATE), (rest, RATE)):
            optimiser.param_groups[0]["lr"] = rate * (1 - epoch / EPOCHS)
        for indices in islice(batches(order, BATCH), steps):
            network.zero_grad()
            turns.losses(indices).mean().backward()
            with torch.sparse.check_sparse_tensor_invariants(False):  # said outright, or torch warns
                words.step()
            rest.step()
        loss = held_out.mean_loss()
        log.info("learn macros, %d of %d: validation_loss %.4g", epoch + 1, EPOCHS, loss)
        if loss <= best[0]:
            best = loss, copy.deepcopy(network.state_dict())
    network.load_state_dict(best[1])
    return ranker
