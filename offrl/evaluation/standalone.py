"""Scoring pairs and evaluating one model outside a job, in this process."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import reduce
from typing import TYPE_CHECKING, Any

from offrl.config.data import Reading
from offrl.config.parts import Evaluate, Reward
from offrl.config.selection import Negatives
from offrl.corpus.batching import batches
from offrl.corpus.cleaning import Cleaning
from offrl.corpus.dialogue import Example
from offrl.corpus.files import sources
from offrl.corpus.formats.json_files import json_lines
from offrl.corpus.formats.names import Reader
from offrl.corpus.limits import checked_text
from offrl.corpus.reading import describe, read_corpus
from offrl.corpus.splits import cleaned
from offrl.errors import UserError
from offrl.evaluation.metrics import NAMES, OVERLAPS, SETTINGS, optional_metrics
from offrl.generation.interface import top_k
from offrl.models.metadata import ModelMetadata, SelectorMetadata, require_whole
from offrl.models.sources import require_model
from offrl.rewards.contradiction import contradiction
from offrl.rewards.encoders import Encoder
from offrl.rewards.reply_metric import MetricSet
from offrl.rewards.rule import RewardRule
from offrl.selection.groups import CUT, Distractors
from offrl.storage.folder import Folder

if TYPE_CHECKING:
    from offrl.rewards.scoring import Scorer

log = logging.getLogger(__name__)
_PAIRS_AT_ONCE = 2048
_DIALOGUES_AT_ONCE = 32


def _scorer(reward: Reward, precision: str) -> "Scorer":
    encoder = Encoder.named(reward.encoder, reward.layer, reward.baseline)
    require_model(encoder.name, "encoder")
    from offrl.models.hardware import Hardware
    from offrl.rewards.scoring import Scorer

    return Scorer(encoder, Hardware.detect(precision))


def _pairs(place: str) -> Iterator[dict[str, Any]]:
    for source in sources(place):
        for where, _, row, *_ in json_lines(source, Reader(Reading())):
            if not isinstance(row, dict) or not {"candidate", "reference"} <= row.keys():
                raise UserError(f'{where}: expected an object with "candidate" and "reference".')
            for key in ("candidate", "reference"):
                checked_text(row[key], f"{where}: the {key}")
            yield row


def score_pairs(place: str, reward: Reward, precision: str) -> Iterator[dict[str, Any]]:
    """The whole file is checked before the encoder loads."""
    if not sum(1 for _ in _pairs(place)):
        return
    scorer = _scorer(reward, precision)
    for batch in batches(_pairs(place), _PAIRS_AT_ONCE):
        scores = scorer.pairs([(row["candidate"], row["reference"]) for row in batch], reward.threshold)
        for row, score in zip(batch, scores, strict=True):
            click = score > reward.threshold
            strict = click and not contradiction(row["candidate"], row["reference"])
            yield row | {"bertscore": score, "click": int(click), "strict_click": int(strict)}


def _dialogues(place: str, reader: Reader, cleaning: Cleaning) -> list[Example]:
    dialogues = (cleaned(dialogue, cleaning, reader.counts) for _, dialogue in read_corpus(place, reader))
    examples = [Example(dialogue) for dialogue in dialogues if dialogue.agent_turns or dialogue.logged]
    for warning in reader.warnings():
        log.warning("%s", warning)
    if not examples:
        raise UserError(f"{place} has no agent turn: no message has the role `assistant`.")
    return examples


def evaluate_model(
    model: Folder, place: str, reader: Reader, reward: Reward, settings: Evaluate, precision: str
) -> dict[str, Any]:
    examples = [e for e in _dialogues(place, reader, ModelMetadata.read(model).cleaning) if e.dialogue.agent_turns]
    if not examples:
        raise UserError(f"{place} has no reply that an agent sent, and so nothing to score against.")
    require_whole(model)
    scorer = _scorer(reward, precision)
    from offrl.evaluation.measuring import Measured
    from offrl.evaluation.statistics import Bootstrap
    from offrl.generation.candidates import propose
    from offrl.generation.tree_decoder import TreeDecoder
    from offrl.models.hardware import Hardware

    with ExitStack() as stack:
        hardware = Hardware.detect(precision)
        engine = TreeDecoder(stack.enter_context(model.on_disk()), hardware)
        metric_sets = [MetricSet(OVERLAPS, hardware, stack, gold=False)]
        for metric in filter(None, optional_metrics(settings.perplexity, reward.bleurt).values()):
            try:
                require_model(metric.source, SETTINGS[metric.name])
                metric_sets.append(MetricSet([metric], hardware, stack, gold=False))
            except UserError as error:
                log.warning("%s is missing: %s", NAMES[metric.name], error)

        def measure(batch: list[Example]) -> list[Example]:
            scored = scorer.score_clicks(propose(engine, batch, top_k(settings.top_k)), reward.threshold)
            return reduce(lambda found, metric_set: metric_set(found), metric_sets, scored)

        rule = RewardRule(reward.kind, reward.threshold)
        measured = Measured.of((e for batch in batches(examples, _DIALOGUES_AT_ONCE) for e in measure(batch)), rule)
    return Bootstrap(measured.dialogue_of_turn, settings.resamples, 0).intervals(measured.columns())


def evaluate_selector(model: Folder, place: str, reader: Reader, resamples: int, precision: str) -> dict[str, Any]:
    examples = _dialogues(place, reader, SelectorMetadata.read(model).cleaning)
    require_whole(model)
    examples = Distractors(examples, Negatives().test, 0)(examples)
    from offrl.evaluation.ranking import Groups
    from offrl.evaluation.statistics import Bootstrap
    from offrl.models.hardware import Hardware
    from offrl.selection.selector import Selector

    with model.on_disk() as path:
        selector = Selector(path, Hardware.detect(precision))
    groups = Groups.of(e for batch in batches(examples, _DIALOGUES_AT_ONCE) for e in selector.rank(batch)).checked(
        place
    )
    counts = reader.counts + groups.dropped + Counter({"responses cut": int(groups.of_all(CUT).sum())})
    log.info("%d groups ranked, of %s", len(groups.turns), describe(counts))
    return Bootstrap([number for number, _, _ in groups.turns], resamples, 0).intervals(groups.columns())
