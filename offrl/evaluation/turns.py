"""Every held-out turn with each method's reply and metrics. A run stores this, for comparisons and ratings."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import FORMAT, fingerprint, read_versioned
from offrl.data.dialogue import ASSISTANT, Dialogue
from offrl.data.text.words import spaced
from offrl.evaluation.schema import Results
from offrl.evaluation.statistics import MetricColumns
from offrl.models.tokens.pairs import spoken_before

TURNS = "turns.parquet"
RESULTS = "results.json"
_CONTEXT_MESSAGES = 8
_REPLY = "reply"


@dataclass(frozen=True)
class Turns:
    """Every model's reply and metrics at each held-out turn."""

    about: dict[str, list[Any]]
    columns: dict[str, MetricColumns]
    """The metrics of each label."""
    replies: dict[str, list[str]]

    @staticmethod
    def describe(turns: Iterable[tuple[int, Dialogue, int]]) -> dict[str, list[Any]]:
        """Builds the `about` columns from each turn's conversation number, dialogue and index."""
        about = defaultdict[str, list[Any]](list)
        for number, dialogue, turn in turns:
            context = spoken_before(dialogue.messages, turn)
            about["dialogue"].append(number)
            about["dialogue_id"].append(dialogue.id)
            about["turn"].append(turn)
            about["example"].append(f"{dialogue.key}/{turn}")
            about["agent_turn"].append(1 + sum(message.role == ASSISTANT for message in context))
            about["context_words"].append(sum(len(spaced(message.content).split()) for message in context))
            about["context"].append(json.dumps([(m.role, m.content) for m in context[-_CONTEXT_MESSAGES:]]))
            about["gold"].append(dialogue.messages[turn].content)
        return dict(about)

    @property
    def key(self) -> str:
        return fingerprint(self.about["example"])

    def context(self, index: int) -> list[list[str]]:
        return list(json.loads(self.about["context"][index]))

    def write(self, folder: Folder) -> None:
        table: dict[str, Any] = dict(self.about)
        for label, columns in self.columns.items():
            table |= {f"{label}/{name}": values for name, values in {_REPLY: self.replies[label], **columns}.items()}
        folder.write_table(TURNS, pa.table(table, metadata={"offrl_format": str(FORMAT)}))


def read_run(run: Folder) -> tuple[Results, Turns]:
    if not (run.has(RESULTS) and run.has(TURNS)):
        raise UserError(f"{run} is not a finished run: it lacks {RESULTS} or {TURNS}.")
    results = cast(Results, read_versioned(run, RESULTS))
    turns = Turns({}, {}, {})
    for key, values in run.read_table(TURNS).to_pydict().items():
        label, _, name = key.rpartition("/")
        if not label:
            turns.about[name] = values
        elif name == _REPLY:
            turns.replies[label] = values
        else:
            turns.columns.setdefault(label, {})[name] = np.array(values, float)
    return results, turns
