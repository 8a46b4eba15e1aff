"""Which layer of an encoder BERTScore reads, and the baseline that rescales it."""

import csv
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import TYPE_CHECKING

from offrl.core.errors import UserError
from offrl.models.hub import name_and_revision

if TYPE_CHECKING:
    from offrl.core.config.parts import Reward

_COMMON_LAYERS = {"roberta-large": 17, "roberta-base": 10, "distilroberta-base": 5}
"""Known here because importing the bert_score package for its whole table takes seconds."""


@dataclass(frozen=True)
class Encoder:
    """The model, layer and baseline that define a BERTScore."""

    name: str
    layer: int
    baseline: float

    @classmethod
    def of(cls, reward: "Reward") -> "Encoder":
        if not reward.encoder:
            raise UserError("BERTScore needs an encoder, and none is named.")
        return cls.named(reward.encoder, reward.layer, reward.baseline)

    @classmethod
    def named(cls, name: str, layer: int | None = None, baseline: float | None = None) -> "Encoder":
        """What is not given comes from the bert_score package's tables, by the name's last part or the whole."""
        from offrl.models.sources import anchored  # it needs pyarrow, and the GPU benchmark runs without

        repository = name_and_revision(name)[0]
        short = _short_name(name)
        layer = layer or _COMMON_LAYERS.get(short) or _tuned_layer(repository, short)
        if baseline is None:
            baseline = _baseline(repository, short, layer)
        return cls(anchored(name), layer, baseline)


def missing_threshold(reward: "Reward") -> str | None:
    """Why no click can be told from its BERTScore. Raw scores of unrelated texts lie far above the default."""
    if reward.has_threshold or Encoder.of(reward).baseline:
        return None
    return (
        f"The default threshold, {reward.threshold:g}, is for scores that a baseline has rescaled, and these are raw. "
        f"Give {reward.encoder}'s `baseline`, or a `threshold` on its own scale; `offrl score` shows its scores."
    )


def threshold_for_raw_scores(reward: "Reward") -> float | None:
    """Where the default lies among an encoder's raw scores, if those were asked for and its baseline is known."""
    if not reward.encoder or reward.has_threshold or reward.baseline != 0:
        return None
    try:
        baseline = Encoder.named(reward.encoder, reward.layer).baseline
    except UserError:
        return None
    return round(baseline + reward.threshold * (1 - baseline), 4)


def require_threshold(reward: "Reward") -> None:
    if reason := missing_threshold(reward):
        raise UserError(f"reward.threshold: {reason}")


def _short_name(name: str) -> str:
    return name_and_revision(name)[0].rstrip("/").rsplit("/", 1)[-1]


def _tuned_layer(name: str, short: str) -> int:
    from bert_score.utils import model2layers

    if layer := model2layers.get(name) or model2layers.get(short):
        return int(layer)
    raise UserError(f"BERTScore has no tuned layer for the encoder {name}. Give its `layer` and `baseline`.")


def _baseline(name: str, short: str, layer: int) -> float:
    tables = Path(str(distribution("bert-score").locate_file("bert_score/rescale_baseline/en")))
    for table in (tables / f"{name.lstrip('/')}.tsv", tables / f"{short}.tsv"):
        if table.is_file():
            for row in csv.DictReader(table.read_text().splitlines()):
                if int(row["LAYER"]) == layer:
                    return float(row["F"])
    raise UserError(f"BERTScore has no baseline for layer {layer} of {name}. Give its `baseline`; 0 leaves scores raw.")
