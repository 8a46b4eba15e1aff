"""Scoring pairs and evaluating one model outside a job, in this process."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from offrl.config.data import Reading
from offrl.config.job import Evaluate, Reward
from offrl.corpus.batching import batches
from offrl.corpus.dialogue import Example
from offrl.corpus.files import sources
from offrl.corpus.formats.json_files import json_lines
from offrl.corpus.formats.names import Reader
from offrl.corpus.limits import checked_text
from offrl.corpus.reading import read_corpus
from offrl.corpus.splits import cleaned
from offrl.errors import UserError
from offrl.generation.decoding import top_k
from offrl.models.card import Card
from offrl.models.sources import require_model
from offrl.rewards.encoders import Encoder
from offrl.rewards.rule import RewardRule
from offrl.storage.folder import Folder

if TYPE_CHECKING:
    from offrl.rewards.scoring import Scorer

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
            yield row | {"bertscore": score, "click": int(score > reward.threshold)}


def evaluate_model(
    model: Folder, place: str, reader: Reader, reward: Reward, settings: Evaluate, precision: str
) -> dict[str, Any]:
    cleaning = Card.read(model).cleaning
    dialogues = (cleaned(dialogue, cleaning, reader.counts) for _, dialogue in read_corpus(place, reader))
    examples = [Example(dialogue) for dialogue in dialogues if dialogue.agent_turns]
    if not examples:
        raise UserError(f"{place} has no agent turn: no message has the role `assistant`.")
    scorer = _scorer(reward, precision)
    from offrl.evaluation.measuring import Measured
    from offrl.evaluation.statistics import Bootstrap
    from offrl.generation.candidates import propose
    from offrl.generation.tree_decoder import TreeDecoder
    from offrl.models.hardware import Hardware

    with model.on_disk() as path:
        policy = TreeDecoder(path, Hardware.detect(precision))
    proposed = (propose(policy, batch, top_k(settings.top_k)) for batch in batches(examples, _DIALOGUES_AT_ONCE))
    scored = (example for batch in proposed for example in scorer.settle(scorer.score(batch), reward.threshold))
    measured = Measured.of(scored, RewardRule(reward.kind, reward.threshold))
    return Bootstrap(measured.dialogue_of_turn, settings.resamples, 0).intervals(measured.columns())
