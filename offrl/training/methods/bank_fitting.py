"""The bank's head on fixed states. It needs many more passes than a language model could afford or would survive."""

from itertools import chain, count, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offrl.models.click_model import CODE_WIDTH, BankHead
from offrl.rewards.click_labels import ClickLabels

_PASSES = 8
_FEWEST_STEPS = 200
_BATCH = 64
_RATE = 3e-4
_DROPOUT = 0.4
_WEIGHT_DECAY = 1.0
_WARMUP = 0.05


def new_bank_head(labels: ClickLabels, states: Tensor) -> BankHead:
    """A head that starts at each reply's base rate, with similar codes for replies that win the same turns."""
    head = BankHead(states.shape[1], len(labels.replies))
    head.prior = labels.prior
    head.codes.weight.data = labels.codes(CODE_WIDTH)
    head.turn.standardise_as(states)
    return head


def bank_loss(logits: Tensor, targets: Tensor, labels: ClickLabels) -> Tensor:
    """[turns] cross-entropy over the bank, on a scale that does not grow with its size."""
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1) / labels.clicks_a_turn


@torch.enable_grad()
def fitted_bank_head(labels: ClickLabels, states: Tensor, targets: Tensor, device: torch.device) -> BankHead:
    torch.manual_seed(0)
    head = new_bank_head(labels, states).to(device)
    optimiser = torch.optim.AdamW(head.parameters(), _RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    steps = max(_FEWEST_STEPS, _PASSES * len(states) // _BATCH)
    batches = chain.from_iterable(torch.randperm(len(states)).split(_BATCH) for _ in count())
    for step, rows in enumerate(islice(batches, steps)):
        optimiser.param_groups[0]["lr"] = _RATE * (1 - step / steps) * min(1, (step + 1) / (_WARMUP * steps))
        optimiser.zero_grad()
        bank_loss(head(states[rows].to(device), _DROPOUT), targets[rows].to(device), labels).mean().backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimiser.step()
    return head.cpu().requires_grad_(False)


def fitted_offset(logits: Tensor, clicks: Tensor) -> float:
    """What to add to the log-odds to match the click rate. A unit normal prior keeps it small where clicks are few."""
    low = -10.0
    high = 10.0
    for _ in range(30):
        middle = (low + high) / 2
        if ((logits + middle).sigmoid() - clicks).sum() + middle > 0:
            high = middle
        else:
            low = middle
    return (low + high) / 2
