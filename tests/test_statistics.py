import numpy as np
import pytest

from offrl.corpus.dialogue import Candidate, Example
from offrl.corpus.shards import Shard, write_dialogues
from offrl.evaluation.baselines import Commonest, Tfidf
from offrl.evaluation.measuring import Measured
from offrl.evaluation.results import summarise
from offrl.evaluation.statistics import Bootstrap, holm
from offrl.online.clock import covered
from offrl.rewards.rule import RewardRule
from offrl.storage.folder import Folder
from tests.support.tiny import chat


def test_intervals_cover_the_truth_on_clustered_turns():
    random, hits = np.random.default_rng(0), 0
    for _ in range(300):
        owner = np.repeat(np.arange(100), random.integers(2, 15, 100))
        clicks = (random.random(len(owner)) < random.beta(1, 3, 100)[owner]).astype(float)
        found = Bootstrap(owner, 500, 0).intervals({"click": clicks})["click"]
        hits += found["low"] <= 0.25 <= found["high"]
    assert 0.91 <= hits / 300 <= 0.98


def test_differences_are_paired():
    noise = np.random.default_rng(0).normal(size=50)
    gaps = Bootstrap(range(50), 1000, 0).differences({"up": noise + 0.01, "same": noise}, {"up": noise, "same": noise})
    assert [gaps["up"]["low"], gaps["up"]["high"]] == pytest.approx([0.01, 0.01])
    assert gaps["same"] == {"mean": 0, "low": 0, "high": 0, "p": 1}


def test_holm():
    assert holm({"a": 0.01, "b": 0.04, "c": 0.03}) == pytest.approx({"a": 0.03, "b": 0.06, "c": 0.06})


def verdict(dialogues, **rates):
    def measured(rate):
        turns = [[Candidate(1, 0, "x", bertscore=float(n < rate * dialogues))] for n in range(dialogues)]
        return Measured(RewardRule({"bertclick": 1}, 0.6), list(range(dialogues)), ["x"] * dialogues, turns)

    methods = {label: measured(rate) for label, rate in {"tf": 0.2, **rates, "commonest": 0, "tfidf": 0.1}.items()}
    return summarise(methods, {}, {label: [label] for label in rates}, 2000, 0)["verdict"]


def test_a_winner_is_named_only_when_the_data_supports_one():
    assert verdict(100, a=0.6, b=0.3)["winner"] == "a"
    close = verdict(100, a=0.6, b=0.59)
    assert (close["winner"], close["beat_tf"]) == (None, ["a", "b"])
    assert verdict(100, a=0.22, b=0.05)["beat_tf"] == []
    assert "too few" in verdict(5, a=1)["text"]


def test_the_baselines_answer_from_training_dialogues(tmp_path):
    train = [chat("my lamp broke", "new lamp"), chat("parcel is late", "wait"), chat("where is it", "wait")]
    shards = [Shard(write_dialogues(Folder.at(tmp_path), train), 3, Folder.at(tmp_path))]
    for baseline, expected in [(Commonest, ["wait", "new lamp"]), (Tfidf, ["new lamp", "wait"])]:
        (turn,) = baseline(shards, 2)([Example(chat("the lamp is broke", "parcel is late"))])[0].generated()
        assert [candidate.text for candidate in turn] == expected


def test_overlapping_work_counts_once():
    assert covered([(5, 6), (0, 2), (1, 3), (1.5, 2)]) == 4
