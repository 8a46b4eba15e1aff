"""A finished run's results from given replies, with no model behind them."""

import numpy as np

from offrl.core.storage.folder import Folder
from offrl.evaluation.report.page import write_report
from offrl.evaluation.report.results import Comparison, summarise
from offrl.evaluation.turns import Turns
from tests.support.tiny import chat


def write_run(path, replies, scores, question="hello", **scoring):
    """`replies` and `scores` give each label's text and BERTScore at each turn. A reply with a 9 contradicts."""
    count = len(scores["tf"])
    about = Turns.describe((n, chat(f"{question} {n}", f"gold {n}"), 1) for n in range(count))
    columns = {label: {"bertscore": np.array(each, float)} for label, each in scores.items()}
    for label, each in columns.items():
        each["bertclick"] = (each["bertscore"] > 0.6) * 1.0
        each["strict_click"] = each["bertclick"] * ["9" not in text for text in replies[label]]
    turns = Turns(about, columns, replies)
    results = summarise(
        turns, Comparison("bertclick", "tf", {label: [label] for label in scores if label != "tf"}, 1000, 0)
    )
    setup = {"turns": count, "dialogues": count, "split": "test", "encoder": {}, "threshold": 0.6, "resamples": 1000}
    setup |= {"source": "synthetic", "data": {}, "models": {}, "seed": 0, "versions": {}}
    setup["scoring"] = {"examples": turns.key, "encoder": "a", "threshold": 0.6, **scoring}
    results |= {"format": 1, "setup": setup, "training": {}, "seconds": {}}
    write_report(Folder.at(path), results, turns)
    return results
