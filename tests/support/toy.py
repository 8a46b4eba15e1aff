"""A task with a known best reply. Agents mostly give the middling one, so teacher forcing learns that."""

import json
import os
import random

GOOD, USUAL, BAD = REPLIES = ("refund sent", "please wait", "go away")
QUESTIONS = ("parcel late", "item broken", "wrong size")
ANSWERS = dict(zip(QUESTIONS, ("tracking it", "sending another", "swapping it"), strict=True))


def helpful(context, candidate, gold):
    return {GOOD: 1.0, USUAL: 0.5}.get(candidate, 0.0)


def rude(context, candidate, gold):
    return {BAD: 1.0, USUAL: 0.5}.get(candidate, 0.0)


def fragile(context, candidate, gold):
    if context[0]["content"] == os.environ.get("TOY_BREAKS_ON"):
        raise KeyError("no such order")
    return helpful(context, candidate, gold)


def undefined(context, candidate, gold):
    return float("nan")


def squared_gap(logprobs, ref_logprobs, rewards, lengths, beta=0.2):
    """A method's loss: each reply's log-ratio should be its advantage over beta."""
    return ((beta * (logprobs - ref_logprobs) - (rewards - rewards.mean())) ** 2).mean()


def first_reply(model):
    import offrl

    return offrl.load(model).suggest([{"role": "user", "content": QUESTIONS[0]}], 1)[0]["text"]


def write_corpus(folder, train=66, dev=11, test=11):
    folder.mkdir(exist_ok=True)
    replies = [USUAL] * 5 + [GOOD] * 3 + [BAD] * 3
    for split, count in {"train": train, "dev": dev, "test": test}.items():
        rows = [
            {
                "id": f"{split}-{n}",
                "messages": [
                    {"role": "user", "content": QUESTIONS[n % 3]},
                    {"role": "assistant", "content": replies[n % 11]},
                ],
            }
            for n in range(count)
        ]
        random.Random(0).shuffle(rows)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder
