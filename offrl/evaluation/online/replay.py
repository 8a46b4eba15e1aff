"""`offrl replay`: whether a model would have been clicked more than the live one, as far as the log can tell."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from offrl.core.batching import batches
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.stage import read_versioned
from offrl.data.dialogue import ASSISTANT
from offrl.data.forgotten import digest_of
from offrl.data.formats.times import aware, parse_time
from offrl.evaluation.online.off_policy import ClickEstimator, Draw
from offrl.evaluation.online.served_log import ServedTurn, served_turns
from offrl.evaluation.statistics import Bootstrap, Interval, in_words
from offrl.models.metadata import LEARNT
from offrl.models.sources import run_of
from offrl.suggest.request import SuggestRequest
from offrl.suggest.suggester import Suggester

BETTER = "better"
WORSE = "worse"
UNCLEAR = "unclear"
_FEWEST_CONVERSATIONS = 30
_FEWEST_CLICKS = 20
_LEAST_EFFECTIVE_TURNS = 50
_MOST_UNSUPPORTED = 0.1
_RESAMPLES = 4000
_AT_ONCE = 256


@dataclass(frozen=True)
class LoggedDraws:
    """The turns of a log that can be replayed, and a count of the others by cause."""

    requests: list[SuggestRequest]
    draws: list[Draw]
    left_out: Counter[str]
    live: str | None
    """The live model's fingerprint."""


def _draw_of(turn: ServedTurn) -> tuple[Draw, dict[str, Any]] | None:
    """The list that was served before any typing, as far as the agent was shown it."""
    for served in reversed(turn.row.get("lists", ())):
        texts = [served["pool"][index]["text"] for index in served["shown"]]
        count = min(len(texts), len(turn.shown))
        if served["typed"] or texts[:count] != turn.shown[:count] or (texts and not count):
            continue
        draw = Draw(
            turn.row["conversation"],
            [each["text"] for each in served["pool"]],
            [each["confidence"] for each in served["pool"]],
            [each["weight"] for each in served["pool"]] if served["explored"] else None,
            served["shown"][:count],
            turn.used if turn.used is not None and turn.used < count else None,
            served["k"] if count == len(texts) else count,
        )
        return draw, served
    return None


def _live_fingerprint(turns: Sequence[ServedTurn]) -> str | None:
    """The fingerprint of the model that served the latest turn. If two served at once, it raises."""
    served = [turn.row for turn in turns if turn.row.get("lists")]
    latest = max(served, key=lambda row: str(row["time"]), default=None)
    if latest is None:
        return None
    began = min(row["time"] for row in served if row["fingerprint"] == latest["fingerprint"])
    beside = {row["model"]: row["fingerprint"] for row in served if row["time"] > began}
    beside[latest["model"]] = latest["fingerprint"]
    if len(beside) > 1:
        choices = " and ".join(f"{fingerprint} ({name})" for name, fingerprint in beside.items())
        raise UserError(f"The log has two models at once, {choices}. Give the live one's fingerprint with --live.")
    return str(latest["fingerprint"])


def read_draws(
    place: str, since: date | None = None, learnt: Collection[str] = (), live: str | None = None
) -> LoggedDraws:
    """Reads the turns that can be replayed, less those whose conversation's digest is among the `learnt`."""
    turns = served_turns(place)
    where = place
    try:
        found = LoggedDraws([], [], Counter(), live or _live_fingerprint(turns))
        for turn in turns:
            where = turn.where
            drawn = _draw_of(turn)
            if since and parse_time(turn.row["time"]) < aware(since):
                found.left_out["before --since"] += 1
            elif digest_of(turn.row["conversation"]) in learnt:
                found.left_out["that the model learnt from"] += 1
            elif not drawn:
                found.left_out["with no record of the list that was served"] += 1
            elif drawn[1]["fingerprint"] != found.live:
                found.left_out["from another model than the live one"] += 1
            elif drawn[1]["brought"]:
                found.left_out["whose request brought its own macros or articles"] += 1
            else:
                draw = drawn[0]
                about = {"conversation": draw.conversation, "fields": turn.row.get("fields", {})}
                found.requests.append(SuggestRequest.parsed(turn.row["context"], k=draw.length, **about))
                found.draws.append(draw)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"{where} is damaged: {type(error).__name__}: {error}") from error
    return found


def learnt_conversations(model: Folder) -> set[str] | None:
    """Digests of the ids that a model was trained or tuned on. In format 1, only its run knows them."""
    if model.has(LEARNT):
        return set(read_versioned(model, LEARNT)["conversations"])
    run = run_of(model)
    usage = RunFile.read(run).usage
    if usage is None or usage.dev is None:
        return None
    shards = {*usage.train, *usage.dev}
    tables = ((run / "dialogues").read_table(shard, ["id"]) for shard in shards)
    return {digest_of(name) for table in tables for name in table[0].to_pylist()}


def _doubts(draws: Sequence[Draw], diagnostics: dict[str, float]) -> list[str]:
    conversations = len({draw.conversation for draw in draws})
    clicks = sum(draw.used is not None for draw in draws)
    doubts = []
    if conversations < _FEWEST_CONVERSATIONS:
        doubts.append(f"it has {conversations} conversation(s), and needs {_FEWEST_CONVERSATIONS}")
    if clicks < _FEWEST_CLICKS:
        doubts.append(f"it has {clicks} click(s), and needs {_FEWEST_CLICKS}")
    effective = diagnostics["effective_sample_size"]
    if effective < _LEAST_EFFECTIVE_TURNS:
        doubts.append(f"its effective sample is {effective:.0f} turn(s), and needs {_LEAST_EFFECTIVE_TURNS}")
    return doubts


def _verdict(draws: Sequence[Draw], gaps: dict[str, Interval], diagnostics: dict[str, float]) -> tuple[str | None, str]:
    """Calls a model better or worse only if that holds however its new replies would have fared."""
    gap = gaps["estimate"]
    doubts = _doubts(draws, diagnostics)
    span = in_words(gap)
    if not doubts and gaps["least"]["low"] > 0:
        return BETTER, f"The model is better than the live one ({span})."
    if not doubts and gaps["most"]["high"] < 0:
        return WORSE, f"The model is worse than the live one ({span})."
    unsupported = diagnostics["unsupported_share"]
    if unsupported > _MOST_UNSUPPORTED or (unsupported and not gap["low"] <= 0 <= gap["high"]):
        cause = "" if all(draw.weights is not None for draw in draws) else ", partly as the server had no --explore"
        doubts.append(f"it cannot speak for {unsupported:.0%} of the model's suggestions{cause}")
    if doubts:
        return None, f"The log cannot tell: {'; '.join(doubts)}. Log more, or try the model with `offrl serve --split`."
    return UNCLEAR, f"The model is not clearly better or worse than the live one ({span})."


def compare_lists(draws: Sequence[Draw], lists: Sequence[Sequence[str]], resamples: int = _RESAMPLES) -> dict[str, Any]:
    """Compares `lists` with those that the live model would have shown without exploring."""
    estimator = ClickEstimator(draws)
    model = estimator.of(lists)
    live = estimator.of([draw.pool for draw in draws]).click_rates
    logged = np.array([draw.used is not None for draw in draws], float)
    numbers: dict[str, int] = {}
    bootstrap = Bootstrap([numbers.setdefault(draw.conversation, len(numbers)) for draw in draws], resamples, 0)
    rates = bootstrap.intervals({"model": model.click_rates, "live": live, "logged": logged})
    for rate in rates.values():  # a rare list's weight can carry an estimate past what a rate can be
        rate.update({end: min(1.0, max(0.0, rate[end])) for end in ("mean", "low", "high")})
    columns = {"estimate": model.click_rates - live, "least": model.least_click_rates - live, "cost": live - logged}
    columns["most"] = model.most_click_rates - live
    gaps = bootstrap.intervals(columns)
    diagnostics = model.diagnostics()
    verdict, text = _verdict(draws, gaps, diagnostics)
    return {
        "verdict": verdict,
        "text": text,
        "turns": len(draws),
        "conversations": bootstrap.dialogues,
        **rates,
        "difference": gaps["estimate"],
        "exploration_cost": gaps["cost"],
        **diagnostics,
    }


def replay(logged: LoggedDraws, suggester: Suggester) -> dict[str, Any]:
    about = {
        "left_out": dict(logged.left_out),
        "fingerprint": suggester.fingerprint,
        "live_fingerprint": logged.live,
    }
    if not logged.draws:
        causes = "".join(f"; {count:,} {cause}" for cause, count in logged.left_out.items())
        return {"verdict": None, "text": f"The log cannot tell: no turn can be replayed{causes}.", "turns": 0, **about}
    found = (each for batch in batches(logged.requests, _AT_ONCE) for each in suggester.suggest_all(batch))
    lists = [[suggester.cleaning.text(suggestion["text"], ASSISTANT) for suggestion in each] for each in found]
    return compare_lists(logged.draws, lists) | about
