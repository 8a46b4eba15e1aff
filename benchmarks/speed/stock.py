"""transformers, bert_score, and the recipe of Sodhi et al. (2023). They are given token ids, ready made."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.speed.contender import Batch, Clock, Run, pairs_of, turns_of

_PAPER_ROWS = 8
"""Each padded row costs the same, so a few stand for all."""
_PAPER_BATCH = 32
_PAPER_PROMPT = 96


def load(model: Path, precision: str, dropout: bool = False) -> Any:
    """With the fused GELU that offrl uses."""
    off = {} if dropout else {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, activation_function="gelu_pytorch_tanh", **off)


@torch.inference_mode()
def generate(lm: Any, prompts: list[list[int]], search: str, size: int) -> None:
    """Five replies for each prompt, in batches sorted by length."""
    options = {"num_beams": 5} if search == "beam" else {"do_sample": True, "top_k": 0}
    ordered = sorted(prompts, key=len)
    for start in range(0, len(ordered), size):
        rows = [torch.tensor(prompt) for prompt in ordered[start : start + size]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left").to(lm.device)
        lm.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), num_return_sequences=5, **options)


def _decoding(model: Path, precision: str, search: str) -> Run:
    lm = load(model, precision)

    def run(batch: Batch, size: int, clock: Clock) -> None:
        with clock.timing(len(turns_of(batch))):
            generate(lm, [turn["prompt"] for turn in turns_of(batch)], search, size)

    return run


def beam(model: Path, precision: str) -> Run:
    return _decoding(model, precision, "beam")


def sample(model: Path, precision: str) -> Run:
    return _decoding(model, precision, "sample")


def paper_beam(model: Path, precision: str) -> Run:
    lm = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        prompts = [turn["prompt"][-_PAPER_PROMPT:] for turn in turns_of(batch)[::3]]  # their costs simply add up
        with clock.timing(len(prompts)):
            generate(lm, prompts, "beam", 1)

    return run


def _paper_training(model: Path) -> Any:
    lm = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    optimiser = torch.optim.AdamW(lm.parameters(), 1e-6)

    def train(ids: torch.Tensor, units: float, batch: int, clock: Clock) -> None:
        with clock.timing(units):
            for part in ids.split(2):
                lm(part.clamp(min=0), attention_mask=part >= 0, labels=part.where(part >= 0, -100)).loss.backward()
        update = Clock()
        with update.timing(0):
            torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
        clock.seconds += update.seconds * len(ids) / batch  # these rows' share of an update

    return train


def paper_fine_tune(model: Path, precision: str) -> Run:
    train = _paper_training(model)

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        rows = [(turn["prompt"] + reply["ids"])[-512:] for turn in turns_of(batch) for reply in turn["replies"]]
        chosen = rows[: _PAPER_ROWS if len(batch) > 1 else 2]
        train(torch.tensor([row + [-1] * (512 - len(row)) for row in chosen]), len(chosen), _PAPER_BATCH, clock)

    return run


def paper_base(model: Path, precision: str) -> Run:
    train = _paper_training(model)

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        tokens = [token for dialogue in batch for token in dialogue["whole"]]
        blocks = max(1, len(tokens) // 1024)
        ids = torch.tensor((tokens * 1024)[: blocks * 1024]).view(blocks, 1024)
        train(ids, len(batch) * ids.numel() / len(tokens), _PAPER_BATCH // 2, clock)

    return run


def score(model: Path, precision: str) -> Run:
    from bert_score import BERTScorer

    scorer = BERTScorer("FacebookAI/roberta-large", num_layers=17, lang="en")
    scorer._model.to(torch.bfloat16 if precision == "bf16" else torch.float32)

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        candidates, references = map(list, zip(*pairs_of(batch), strict=True))
        with clock.timing(len(candidates)):
            scorer.score(candidates, references)

    return run
