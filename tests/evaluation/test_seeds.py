"""Intervals over seeds and dialogues, by simulation."""

import numpy as np
import pytest
from scipy import stats

from offrl.evaluation.report.verdict import Contest
from offrl.evaluation.seeds import over_seeds, to_settle
from offrl.evaluation.statistics import Bootstrap

TURNS = 5


def contest(random, rates, seeds, seed_sd, dialogues=60):
    """Clicks that depend on the dialogue, on how each method suits it, and on each seed's luck."""
    ease = random.normal(0, 0.05, dialogues)
    draws = random.random((dialogues, TURNS))
    by_seed = {}
    for label, rate in rates.items():
        suits = random.normal(0, 0.03, dialogues)
        luck = [0] if label == "tf" else random.normal(0, seed_sd, seeds)
        own = [np.where(random.random(draws.shape) < 0.3, random.random(draws.shape), draws) for _ in luck]
        by_seed[label] = [
            (u < (rate + ease + suits + x)[:, None]).ravel() * 1.0 for u, x in zip(own, luck, strict=True)
        ]
    bootstrap = Bootstrap(np.repeat(range(dialogues), TURNS).tolist(), 300, 0)
    return Contest("bertclick", "tf", list(rates)[1:], by_seed, bootstrap)


@pytest.mark.parametrize(("seeds", "seed_sd"), [(3, 0), (3, 0.05), (8, 0.05)])
def test_the_interval_covers_the_truth_and_equal_methods_seldom_get_a_winner(seeds, seed_sd):
    random = np.random.default_rng(0)
    runs = [contest(random, {"tf": 0.2, "quark": 0.5, "dt": 0.5}, seeds, seed_sd) for _ in range(200)]
    gaps = [each.leads("quark", ["dt"])["dt"] for each in runs]
    assert np.mean([gap["low"] <= 0 <= gap["high"] for gap in gaps]) >= 0.95
    assert np.mean([each.gains["dt"]["low"] <= 0.3 <= each.gains["dt"]["high"] for each in runs]) >= 0.93
    assert np.mean([bool(each.verdict()["winner"]) for each in runs]) <= 0.05


def test_a_real_gap_is_still_found():
    random = np.random.default_rng(0)
    runs = [contest(random, {"tf": 0.2, "quark": 0.5, "dt": 0.35}, 5, 0.01) for _ in range(20)]
    assert [each.verdict()["winner"] for each in runs].count("quark") >= 18


def test_the_interval_holds_the_t_interval_of_the_seeds():
    means = [0.0, 0.015, 0.017]
    of_dialogues = {"mean": np.mean(means), "low": 0.004, "high": 0.017, "p": 0.001, "detectable": 0.01}
    found = over_seeds(of_dialogues, [means, [0, 0, 0]])
    test = stats.ttest_1samp(means, 0)
    assert found["low"] < test.confidence_interval().low < 0
    assert found["p"] > test.pvalue > 0.05


def test_a_close_call_says_what_would_settle_it():
    by_seed = [[0.21, 0.22, 0.23], [0.2, 0.2, 0.2]]
    gap = over_seeds({"mean": 0.02, "low": 0.0, "high": 0.04}, by_seed)
    seeds, dialogues = to_settle(gap, by_seed, 100)
    of_seeds = stats.t.isf(0.025, 2 + seeds) * 0.01 / np.sqrt(3 + seeds)
    assert np.hypot(of_seeds, 0.02 * np.sqrt(100 / (100 + dialogues))) == pytest.approx(0.7 * 0.02, 0.01)
    assert to_settle(gap | {"mean": 1e-4}, by_seed, 100) is None
    text = contest(np.random.default_rng(1), {"tf": 0.2, "quark": 0.53, "dt": 0.5}, 3, 0.01).verdict()["text"]
    assert "more seed(s) and" in text
