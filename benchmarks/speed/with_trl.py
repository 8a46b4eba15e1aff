"""TRL's trainers. Only their training loops are timed, and each batch makes one update, as ours does."""

import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.speed.contender import Batch, Clock, Run, overlap, turns_of
from benchmarks.speed.stock import load


class _Timing(TrainerCallback):
    def __init__(self, clock: Clock, units: int) -> None:
        self._clock, self._units = clock, units

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._clock.units = self._units
        self._clock.seconds += time.perf_counter() - self._began


def _common(precision: str) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),
        "bf16": precision == "bf16",
        "use_cpu": True,
        "gradient_checkpointing": False,
        "gradient_accumulation_steps": 10_000,
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-6,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def _tokenizer(model: Path) -> Any:
    return AutoTokenizer.from_pretrained(model, eos_token="<_rep_end_>", pad_token="<|endoftext|>")


def fine_tune(model: Path, precision: str) -> Run:
    lm, tokenizer = load(model, "fp32"), _tokenizer(model)

    def run(batch: Batch, mode: dict[str, Any], clock: Clock) -> None:
        rows = [
            {"input_ids": turn["prompt"] + reply["ids"], "labels": [-100] * len(turn["prompt"]) + reply["ids"]}
            for turn in turns_of(batch)
            for reply in turn["replies"]
        ]
        settings = trl.SFTConfig(**_common(precision) | mode)
        timing = [_Timing(clock, len(rows))]
        trl.SFTTrainer(
            lm, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=timing
        ).train()

    return run


def _pairs(replies: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """offrl's rule: each clicked reply against each unclicked one, the four widest gaps."""
    distinct = {reply["text"].strip(): reply for reply in reversed(replies)}.values()
    pairs = [(w, x) for w, x in product(distinct, distinct) if w["score"] > 0.6 >= x["score"]]
    return [(w["text"], x["text"]) for w, x in sorted(pairs, key=lambda p: p[1]["score"] - p[0]["score"])[:4]]


def dpo(model: Path, precision: str) -> Run:
    lm, reference, tokenizer = load(model, "fp32"), load(model, precision), _tokenizer(model)

    def run(batch: Batch, mode: dict[str, Any], clock: Clock) -> None:
        rows = [
            {"prompt": tokenizer.decode(turn["prompt"]), "chosen": chosen, "rejected": rejected}
            for turn in sorted(turns_of(batch), key=lambda turn: len(turn["prompt"]))
            for chosen, rejected in _pairs(turn["replies"])
        ]
        settings = trl.DPOConfig(**_common(precision) | mode, train_sampling_strategy="sequential")
        timing = [_Timing(clock, 2 * len(rows))]
        trl.DPOTrainer(
            lm, reference, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=timing
        ).train()

    return run


def grpo(model: Path, precision: str) -> Run:
    lm, tokenizer = load(model, "fp32"), _tokenizer(model)

    def reward(completions: list[str], gold: list[str], **_: Any) -> list[float]:
        return [overlap([], *pair) for pair in zip(completions, gold, strict=True)]

    def run(batch: Batch, prompts_at_once: int, clock: Clock) -> None:
        turns = sorted(turns_of(batch), key=lambda turn: len(turn["prompt"]))
        rows = [{"prompt": tokenizer.decode(turn["prompt"]), "gold": turn["replies"][0]["text"]} for turn in turns]
        used = len(rows) - len(rows) % prompts_at_once  # it drops a last part-batch
        settings = trl.GRPOConfig(
            **_common(precision) | {"gradient_accumulation_steps": used},
            per_device_train_batch_size=8,
            steps_per_generation=prompts_at_once,
            num_generations=8,
            max_completion_length=32,
            beta=0.04,
            disable_dropout=True,
            shuffle_dataset=False,
        )
        data, timing = Dataset.from_list(rows[:used]), [_Timing(clock, used)]
        trl.GRPOTrainer(lm, reward, settings, data, processing_class=tokenizer, callbacks=timing).train()

    return run
