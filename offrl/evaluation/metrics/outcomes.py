"""How well a value model predicts held-out outcomes, and which replies it favours."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from offrl.data.bank import LEAST_CUSTOMERS
from offrl.data.dialogue import ASSISTANT, USER, VALUE_AFTER, VALUE_BEFORE, Example, by_conversation
from offrl.data.outcomes import OutcomeScale
from offrl.data.text.words import wording_key, words
from offrl.evaluation.metrics.measuring import Measured
from offrl.evaluation.statistics import LEVEL, Bootstrap, Interval, Values, auc

CAVEAT = (
    "Values are estimates from logs, and no customer has seen these models' replies. Whatever the logs do not show, "
    "such as a ticket's difficulty or who chose to rate it, can bias them. Confirm a gain with `offrl serve --split`."
)
_MOMENTS = {"first": 0.0, "middle": 0.5, "last": 1.0}
"""Which agent reply of a conversation the outcome is predicted after."""
_MOST_RESAMPLES = 2000
_BASELINE_DIALOGUES = 50_000
_LISTED = 5

Turn = tuple[Example, int]
Conversation = list[Turn]


def _at(conversations: Sequence[Conversation], share: float) -> list[Turn]:
    return [turns[int(share * (len(turns) - 1))] for turns in conversations]


def _terms(turn: Turn) -> list[str]:
    """What the value model has read by then: the words and word pairs of each side."""
    terms = ["start"]
    example, index = turn
    for message in example.dialogue.messages[: index + 1]:
        found = words(message.content) if message.role in (USER, ASSISTANT) else []
        terms += [f"{message.role} {' '.join(found[i : i + n])}" for n in (1, 2) for i in range(len(found) - n + 1)]
    return terms


def _tfidf_scores(train: Sequence[Turn], good: Sequence[bool], held_out: Sequence[Turn]) -> Values:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    if len(set(good)) < 2:
        return np.zeros(len(held_out))
    vectors = TfidfVectorizer(analyzer=_terms, sublinear_tf=True)
    model = make_pipeline(vectors, LogisticRegression(C=10, max_iter=1000)).fit(train, good)
    return np.asarray(model.decision_function(held_out))


def _resampled(statistic: Callable[[Any], float], count: int, resampling: tuple[int, int]) -> Interval | None:
    whole = statistic(np.arange(count))
    if np.isnan(whole):
        return None
    random = np.random.default_rng(resampling[1])
    draws = [statistic(random.integers(count, size=count)) for _ in range(min(resampling[0], _MOST_RESAMPLES))]
    low, high = np.nanquantile(draws, [LEVEL / 2, 1 - LEVEL / 2])
    return {"mean": whole, "low": float(low), "high": float(high)}


def _aucs(value: Values, tfidf: Values, good: Any, resampling: tuple[int, int]) -> dict[str, Interval | None]:
    statistics = {
        "value": lambda rows: auc(value[rows], good[rows]),
        "tfidf": lambda rows: auc(tfidf[rows], good[rows]),
        "difference": lambda rows: auc(value[rows], good[rows]) - auc(tfidf[rows], good[rows]),
    }
    return {name: _resampled(statistic, len(good), resampling) for name, statistic in statistics.items()}


def _rated(examples: Iterable[Example], scale: OutcomeScale) -> tuple[list[Conversation], list[float]]:
    """The conversations that have an outcome, and their outcomes. Each may span several dialogues of a log."""
    turns: dict[int, Conversation] = defaultdict(list)
    outcomes = {}
    for number, example in by_conversation(islice(examples, _BASELINE_DIALOGUES)):
        outcome = scale.of(example.dialogue)
        if outcome is not None and example.dialogue.agent_turns:
            turns[number] += [(example, index) for index in example.dialogue.agent_turns]
            outcomes[number] = outcome
    return [sorted(each, key=lambda turn: turn[1]) for each in turns.values()], list(outcomes.values())


def _favoured(examples: Sequence[Example]) -> list[dict[str, Any]]:
    """The recurring replies after which the value rises most, and falls most."""
    gains: dict[str, list[tuple[int, str, float]]] = defaultdict(list)
    for number, example in by_conversation(examples):
        for reply in example.candidates:
            gain = reply.measures[VALUE_AFTER] - reply.measures[VALUE_BEFORE]
            gains[wording_key(reply.text)].append((number, reply.text, gain))
    rows: list[dict[str, Any]] = [
        {"text": found[0][1], "advantage": fmean(gain for *_, gain in found), "turns": len(found)}
        for found in gains.values()
        if len({number for number, *_ in found}) >= LEAST_CUSTOMERS
    ]
    rows.sort(key=lambda row: -row["advantage"])
    return rows if len(rows) <= 2 * _LISTED else rows[:_LISTED] + rows[-_LISTED:]


def outcome_results(
    scale: OutcomeScale,
    train: Iterable[Example],
    held_out: Sequence[Example],
    replies: dict[str, Measured],
    resampling: tuple[int, int],
) -> dict[str, Any]:
    """Evaluates the value model. `held_out` has the gold replies' values, and `replies` starts with the reference."""
    learnt, known = _rated(train, scale)
    rated, outcomes = _rated(held_out, scale)
    cut = fmean(known or [0.5])
    good = np.array(outcomes) > cut
    prediction = {}
    for moment, share in _MOMENTS.items() if rated else ():
        turns = _at(rated, share)
        value = np.array([example.by_turn()[index][0].measures[VALUE_AFTER] for example, index in turns])
        tfidf = _tfidf_scores(_at(learnt, share), [outcome > cut for outcome in known], turns)
        prediction[moment] = _aucs(value, tfidf, good, resampling)
    values = {label: measured.measure(VALUE_AFTER)[:, 0] for label, measured in replies.items()}
    reference, *others = values
    bootstrap = Bootstrap(replies[reference].dialogue_of_turn, *resampling)
    return {
        "scale": [scale.worst, scale.best],
        "conversations": len(rated),
        "good": int(good.sum()),
        "auc": prediction,
        "favoured": _favoured(held_out),
        "methods": bootstrap.intervals(values),
        "differences": bootstrap.differences(values, dict.fromkeys(others, values[reference])),
    }
