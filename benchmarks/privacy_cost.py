"""The clicks that masking and the guard cost a model's first suggestion, on the dev split of a corpus.

python -m benchmarks.privacy_cost MODEL DATA [DIALOGUES]

MODEL was trained without masking. Its greedy replies are scored against what the agents really wrote.
"""

import json
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import offrl
from offrl.core.batching import batches
from offrl.core.config.loading import load_corpus
from offrl.data.dialogue import Dialogue, Example
from offrl.data.guard_learning import learn_guard
from offrl.data.splits import Splitter, cleaning_of
from offrl.data.text.guard import Guard
from offrl.evaluation.statistics import Bootstrap
from offrl.models.decoding.candidates import propose
from offrl.models.decoding.interface import SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.hardware import Hardware


def _split(data: str, name: str, *options: str) -> list[Dialogue]:
    corpus = load_corpus(data, options)
    return [dialogue for split, dialogue in Splitter(corpus.data, cleaning_of(corpus)) if split == name]


def _greedy(decoder: TreeDecoder, dialogues: list[Dialogue]) -> list[list[str]]:
    answered = (
        e for batch in batches(map(Example, dialogues), 32) for e in propose(decoder, batch, [SamplingParams()])
    )
    return [[reply.text.strip() for (reply,) in example.generated()] for example in answered]


def _guarded(guard: Guard, dialogues: list[Dialogue], replies: list[list[str]]) -> list[str]:
    return [
        guard.for_chat(message.content for message in dialogue.messages[:turn]).blanked(text)[0]
        for dialogue, own in zip(dialogues, replies, strict=True)
        for turn, text in zip(dialogue.agent_turns, own, strict=True)
    ]


def main(model: str, data: str, count: str | None = None) -> None:
    raw = list(islice(_split(data, "dev", "clean.mask=[]"), count and int(count)))
    masked = _split(data, "dev")[: len(raw)]
    guard = learn_guard(_split(data, "train"))
    decoder = TreeDecoder(Path(model), Hardware.detect("auto"))
    written = _greedy(decoder, raw)
    again = iter(_greedy(decoder, [new for old, new in zip(raw, masked, strict=True) if old != new]))
    from_masked = [own if old == new else next(again) for old, new, own in zip(raw, masked, written, strict=True)]
    shown = {
        "as written": [text for own in written for text in own],
        "facts only": _guarded(replace(guard, common=None), raw, written),
        "default": _guarded(guard, masked, from_masked),
    }
    golds = [dialogue.messages[turn].content for dialogue in raw for turn in dialogue.agent_turns]
    scores = offrl.score([text for texts in shown.values() for text in texts], golds * len(shown))
    clicks = dict(zip(shown, np.array([each["click"] for each in scores], float).reshape(len(shown), -1), strict=True))
    bootstrap = Bootstrap([number for number, each in enumerate(raw) for _ in each.agent_turns], 10_000, 0)
    costs = {name: clicks[name] - clicks["default"] for name in ("as written", "facts only")}
    found = {"turns": len(golds), "clicks": bootstrap.intervals(clicks), "cost against": bootstrap.intervals(costs)}
    print(json.dumps(found | {"with blanks": {name: sum("____" in t for t in texts) for name, texts in shown.items()}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
