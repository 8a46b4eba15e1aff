"""Candidates from the logs' stock replies."""

import json

import pytest
import torch

import offrl
from offrl.core.errors import UserError
from offrl.data.dialogue import Dialogue, Example, Message
from offrl.data.synthetic import synthetic_dialogues
from offrl.models.hardware import CPU
from offrl.pipeline.job_file import load_job
from offrl.rewards import bertscore
from offrl.rewards.encoders import Encoder
from offrl.rewards.stock import StockReplies
from tests.support import toy

HELP = ["How can I help you?", "Hi, how can I help you?", "How can I help you today?", "How may I help you?"]
OTHERS = ["Your refund is $40.", "Your refund is $95.", "The courier left it behind a flowerpot."]


@pytest.fixture(scope="module")
def metric(downloaded):
    return bertscore.BertScore(Encoder.named(downloaded("FacebookAI/roberta-base")), CPU)


def offered(stock, gold, count):
    example = Example(Dialogue("d", (Message("user", "Hello"), Message("assistant", gold))))
    ((first, *rest),) = stock.offer([example], count, False)[0].by_turn().values()
    assert (first.text, first.bertscore) == (gold, 1)
    return rest


def test_a_table_holds_the_scores_of_its_pairs(tiny_encoder, monkeypatch):
    monkeypatch.setitem(bertscore._BLOCK_TOKENS, "cpu", 64)
    score = bertscore.BertScore(Encoder(str(tiny_encoder), 2, 0.3), CPU, cache_bytes=1)
    texts = [message.content for dialogue in synthetic_dialogues(3) for message in dialogue.messages]
    candidates, golds = texts[:9], [*texts[5:], ""]
    expected = torch.tensor([score([(candidate, gold) for gold in golds]) for candidate in candidates])
    torch.testing.assert_close(score.table(candidates, golds), expected, atol=1e-5, rtol=0)


def test_each_wording_is_offered_the_reply_that_serves_most_turns(metric):
    stock = StockReplies(metric, enumerate([*reversed(HELP), *OTHERS]), 0.7)
    served = {text: sum(score > 0.7 for score in metric([(text, gold) for gold in HELP])) for text in HELP}
    assert served[stock.replies[0]] == max(served.values()) > min(served.values())
    assert {offered(stock, gold, 1)[0].text for gold in HELP} == {stock.replies[0]}
    assert set(stock.replies) <= set(HELP)


def test_a_contradiction_is_never_offered_and_misses_fill_the_list(metric):
    stock = StockReplies(metric, enumerate([*HELP, *OTHERS[:2] * 2]), 0.6)
    first, *misses = offered(stock, OTHERS[0], 4)
    scores = [candidate.bertscore for candidate in misses]
    assert first.text == OTHERS[0]
    assert {candidate.text for candidate in misses} <= set(HELP)
    assert (
        scores == sorted(scores, reverse=True) == pytest.approx(metric([(c.text, OTHERS[0]) for c in misses]), abs=1e-4)
    )


@pytest.mark.parametrize(
    "private", ["How can I help you, Crystal?", "How can I help you with 48213?", "How can I help you? QWHXTRLP"]
)
def test_one_customers_facts_are_offered_to_no_other(metric, private):
    assert metric([(private, HELP[0])])[0] > 0.4
    assert private not in StockReplies(metric, enumerate([private, *HELP]), 0.4).replies


def test_a_list_of_several_holds_a_miss(metric):
    stock = StockReplies(metric, enumerate([*HELP, OTHERS[0], OTHERS[0]]), 0.6)
    assert [candidate.bertscore > 0.6 for candidate in offered(stock, HELP[0], 3)] == [True, True, False]


def test_what_only_one_dialogue_says_is_no_stock(metric):
    with pytest.raises(UserError, match="no reply in the logs would be a click in another dialogue"):
        StockReplies(metric, [(0, HELP[0]), (0, HELP[1]), (1, OTHERS[2])], 0.6)


def test_methods_train_on_stock_replies(toy_job, toy_run, tmp_path):
    methods = {"tf_top": {"lr": 2e-3}, "dpo": {"lr": 3e-4, "epochs": 1}, "ilql": {"epochs": 1}}
    job = toy_job(tmp_path, methods=methods, reuse=[str(toy_run)])
    results = offrl.run(job, ["candidates.search=logs", "reward.threshold=0.9", "evaluate.rankers=[]"])
    (manifest,) = tmp_path.glob("stages/gather-*/manifest.json")
    assert json.loads(manifest.read_text())["timed_dialogues"] == 66 + 11
    assert toy.first_reply(tmp_path / "models/tf_top") == toy.GOOD
    assert results["differences"]["tf_top"]["reward"]["low"] > 0


@pytest.mark.parametrize(
    ("job", "cause"), [({"methods": {"quark": {}}}, "collect.search"), ({"task": "generate"}, "beam or sample")]
)
def test_jobs_that_need_a_models_own_replies_refuse_the_logs(job, cause):
    with pytest.raises(UserError, match=cause):
        load_job({"out": "o", "model": "m", "data": {"path": "d"}, "candidates": {"search": "logs"}, **job})
