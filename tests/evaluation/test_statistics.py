import numpy as np
import pytest
from scipy import stats

from offrl.core.storage.folder import Folder
from offrl.data.dialogue import Example
from offrl.data.shards import Shard, write_dialogues
from offrl.evaluation.metrics.baselines import Commonest, Tfidf
from offrl.evaluation.report.results import Comparison, summarise
from offrl.evaluation.statistics import Bootstrap, holm, t_test
from offrl.evaluation.turns import Turns
from offrl.training.rl.clock import covered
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
    assert gaps["same"] == {
        "mean": 0,
        "low": 0,
        "high": 0,
        "p": 1,
        "t_test_p": 1,
        "detectable": pytest.approx(0.157, 0.01),
    }


def test_holm():
    assert holm({"a": 0.01, "b": 0.04, "c": 0.03}) == pytest.approx({"a": 0.03, "b": 0.06, "c": 0.06})


def summary(dialogues, **rates):
    def columns(rate):
        return {"bertclick": (np.arange(dialogues) < rate * dialogues) * 1.0}

    methods = {label: columns(rate) for label, rate in {"tf": 0.2, **rates, "commonest": 0, "tfidf": 0.1}.items()}
    about = Turns.describe((n, chat("hi", "x"), 1) for n in range(dialogues))
    turns = Turns(about, methods, {label: ["x"] * dialogues for label in methods})
    return summarise(turns, Comparison("bertclick", "tf", {label: [label] for label in rates}, 2000, 0))


def verdict(dialogues, **rates):
    return summary(dialogues, **rates)["verdict"]


def test_the_t_test_is_the_papers():
    gaps = np.array([1.0, 0, 1, 1, -1, 1])
    assert t_test(gaps) == pytest.approx(2 * stats.t.sf(gaps.mean() / (gaps.std(ddof=1) / 6**0.5), 5))
    assert (t_test(np.zeros(5)), t_test(np.ones(5))) == (1, 0)


def test_the_detectable_difference_is_found_four_times_in_five():
    random, owner = np.random.default_rng(0), np.repeat(np.arange(80), 5)

    def gap(shift):
        noise = random.normal(size=80)[owner] + random.normal(size=400)
        return Bootstrap(owner, 400, 0).differences({"": noise + shift}, {"": 0 * noise})[""]

    smallest = np.mean([gap(0)["detectable"] for _ in range(20)])
    assert 0.73 <= np.mean([gap(smallest)["low"] > 0 for _ in range(300)]) <= 0.88


def test_a_turn_without_a_value_is_left_out_and_an_empty_set_has_none():
    found = Bootstrap([0, 0, 1], 1000, 0).intervals({"some": np.array([1, np.nan, 3]), "none": np.full(3, np.nan)})
    assert found == {"some": {"mean": 2, "low": 1, "high": 3}}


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
