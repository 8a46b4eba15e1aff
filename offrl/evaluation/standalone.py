"""Scoring pairs and evaluating one model outside a job, in this process."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from offrl.core.batching import batches
from offrl.core.config.data import Reading
from offrl.core.config.loading import checked
from offrl.core.config.parts import Compute, Evaluate, Reward
from offrl.core.config.selection import Negatives
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import Example
from offrl.data.files import sources
from offrl.data.formats.json_files import json_lines
from offrl.data.formats.names import Reader
from offrl.data.grounding.grounder import Grounder
from offrl.data.limits import checked_text
from offrl.data.reading import describe, read_corpus
from offrl.data.splits import cleaned
from offrl.data.text.cleaning import Cleaning
from offrl.data.text.contradiction import contradiction
from offrl.evaluation.metrics.catalogue import NAMES, OVERLAPS, SETTINGS, optional_metrics
from offrl.models.decoding.candidates import propose
from offrl.models.decoding.interface import top_k
from offrl.models.metadata import CLICK_HEAD, ModelMetadata, SelectorMetadata, require_whole, scorer_of
from offrl.models.sources import require_model
from offrl.rewards.encoders import Encoder, missing_threshold, require_threshold
from offrl.rewards.reply_metric import MetricSet
from offrl.rewards.rule import RewardRule
from offrl.suggest.guard_file import required_guard
from offrl.training.selector.groups import CUT, Distractors

if TYPE_CHECKING:
    from offrl.rewards.scoring import Scorer

log = logging.getLogger(__name__)
_PAIRS_AT_ONCE = 2048
_DIALOGUES_AT_ONCE = 32


def _scorer(reward: Reward, precision: str) -> "Scorer":
    encoder = Encoder.of(reward)
    require_model(encoder.name, "encoder")
    from offrl.models.hardware import Hardware
    from offrl.rewards.scoring import Scorer

    scorer = Scorer(encoder, Hardware.detect(precision))
    scorer.fast([])  # a checkpoint's fault comes before any other remark
    return scorer


def _pairs(place: str) -> Iterator[dict[str, Any]]:
    for source in sources(place):
        for where, _, row, *_ in json_lines(source, Reader(Reading())):
            if not isinstance(row, dict) or not {"candidate", "reference"} <= row.keys():
                raise UserError(f'{where}: expected an object with "candidate" and "reference".')
            for key in ("candidate", "reference"):
                checked_text(row[key], f"{where}: the {key}")
            yield row


def _threshold(reward: Reward) -> float | None:
    """None where the default would mean nothing, so that scores come without clicks."""
    if reason := missing_threshold(reward):
        log.warning("No click is given. %s", reason)
    return None if reason else reward.threshold


def _verdicts(scorer: "Scorer", pairs: Sequence[tuple[str, str]], threshold: float | None) -> Iterator[dict[str, Any]]:
    if threshold is None:
        yield from ({"bertscore": score, "click": None, "strict_click": None} for score in scorer.fast(pairs))
        return
    for pair, score in zip(pairs, scorer.pairs(pairs, threshold), strict=True):
        click = score > threshold
        yield {"bertscore": score, "click": int(click), "strict_click": int(click and not contradiction(*pair))}


def score_pairs(place: str, reward: Reward, precision: str) -> Iterator[dict[str, Any]]:
    """Scores each pair in a file, all of which is checked before the encoder loads."""
    if not sum(1 for _ in _pairs(place)):
        return
    scorer = _scorer(reward, precision)
    threshold = _threshold(reward)
    for batch in batches(_pairs(place), _PAIRS_AT_ONCE):
        verdicts = _verdicts(scorer, [(row["candidate"], row["reference"]) for row in batch], threshold)
        yield from (row | verdict for row, verdict in zip(batch, verdicts, strict=True))


def score_texts(candidates: Sequence[str], references: Sequence[str], options: dict[str, Any]) -> list[dict[str, Any]]:
    unknown = options.keys() - {"encoder", "layer", "baseline", "threshold", "precision"}
    if unknown:
        raise UserError(f"`{min(unknown)}` is no option. They are encoder, layer, baseline, threshold and precision.")
    precision = checked(Compute, {"precision": options.pop("precision", "auto")}, "").precision
    reward = checked(Reward, options, "")
    if isinstance(candidates, str) or isinstance(references, str) or len(candidates) != len(references):
        raise UserError("Give two lists of texts, with one reference for each candidate.")
    pairs = [
        (checked_text(candidate, "A candidate"), checked_text(reference, "A reference"))
        for candidate, reference in zip(candidates, references, strict=True)
    ]
    scorer = _scorer(reward, precision)
    threshold = _threshold(reward)
    return [each for batch in batches(pairs, _PAIRS_AT_ONCE) for each in _verdicts(scorer, batch, threshold)]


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
    found = _dialogues(place, reader, ModelMetadata.of_writer(model).cleaning)
    grounder = Grounder.of_model(model)
    examples = [Example(grounder.grounded(each.dialogue)) for each in found if each.dialogue.agent_turns]
    if not examples:
        raise UserError(f"{place} has no reply that an agent sent, and so nothing to score against.")
    require_whole(model)
    require_threshold(reward)
    scorer = _scorer(reward, precision)
    from offrl.evaluation.metrics.measuring import Measured
    from offrl.evaluation.statistics import Bootstrap
    from offrl.models.decoding.tree_decoder import TreeDecoder
    from offrl.models.hardware import Hardware
    from offrl.suggest.pipeline import SuggestionPipeline

    with ExitStack() as stack:
        hardware = Hardware.detect(precision)
        path = stack.enter_context(model.on_disk())
        if scorer_of(model) == CLICK_HEAD:
            pipeline = SuggestionPipeline.of_model(path, required_guard(model), hardware)
            answer = partial(pipeline.for_every_turn, count=settings.top_k)
        else:
            answer = partial(propose, TreeDecoder(path, hardware), samplings=top_k(settings.top_k))
        metric_sets = [MetricSet(OVERLAPS, hardware, stack, gold=False)]
        for metric in filter(None, optional_metrics(settings.perplexity, reward.bleurt).values()):
            try:
                require_model(metric.source, SETTINGS[metric.name])
                metric_sets.append(MetricSet([metric], hardware, stack, gold=False))
            except UserError as error:
                log.warning("%s is missing: %s", NAMES[metric.name], error)

        def measure(batch: list[Example]) -> list[Example]:
            scored = scorer.score_clicks(answer(batch), reward.threshold)
            return reduce(lambda found, metric_set: metric_set(found), metric_sets, scored)

        rule = RewardRule(reward.kind, reward.threshold)
        measured = Measured.of((e for batch in batches(examples, _DIALOGUES_AT_ONCE) for e in measure(batch)), rule)
    return Bootstrap(measured.dialogue_of_turn, settings.resamples, 0).intervals(measured.columns())


def evaluate_selector(model: Folder, place: str, reader: Reader, resamples: int, precision: str) -> dict[str, Any]:
    examples = _dialogues(place, reader, SelectorMetadata.read(model).cleaning)
    require_whole(model)
    examples = Distractors(examples, Negatives().test, 0)(examples)
    from offrl.evaluation.metrics.ranking import Groups
    from offrl.evaluation.statistics import Bootstrap
    from offrl.models.hardware import Hardware
    from offrl.training.selector.selector import Selector

    with model.on_disk() as path:
        selector = Selector(path, Hardware.detect(precision))
    ranked = (example for batch in batches(examples, _DIALOGUES_AT_ONCE) for example in selector.rank(batch))
    groups = Groups.of(ranked).checked(place)
    counts = reader.counts + groups.dropped + Counter({"responses cut": int(groups.of_all(CUT).sum())})
    log.info("%d groups ranked, of %s", len(groups.turns), describe(counts))
    return Bootstrap([number for number, _, _ in groups.turns], resamples, 0).intervals(groups.columns())
