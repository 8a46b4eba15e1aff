import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from offrl.core.errors import UserError
from offrl.data.dialogue import Candidate
from offrl.data.synthetic import synthetic_dialogues
from offrl.models.hardware import CPU
from offrl.rewards.bertscore import BertScore
from offrl.rewards.encoders import Encoder
from offrl.rewards.functions import RewardFunction
from offrl.rewards.reply_metric import MetricSet
from offrl.rewards.rule import RewardRule
from offrl.rewards.scoring import Scorer
from tests.support.tiny import chat

TEXTS = [message.content for dialogue in synthetic_dialogues(6) for message in dialogue.messages]
PAIRS = list(zip(TEXTS, TEXTS[5:], strict=False))
BLIND_SPOTS = {
    ("Yes", "No"): 0.996,
    ("Your refund is $40.", "Your refund is $95."): 0.944,
    ("It will arrive on Monday.", "It will arrive on Friday."): 0.963,
    ("You can return this item.", "You cannot return this item."): 0.851,
    ("Thank you, Maria.", "Thank you, David."): 0.850,
}


@pytest.fixture(scope="module")
def raw(tiny_encoder):
    return Encoder(str(tiny_encoder), 2, 0.0)


def test_scores_equal_those_of_the_bert_score_package(downloaded):
    from bert_score import BERTScorer

    name = downloaded("FacebookAI/roberta-base")
    encoder, oracle = Encoder.named(name), BERTScorer(name, num_layers=10, device="cpu")
    oracle._tokenizer = AutoTokenizer.from_pretrained(name, add_prefix_space=True)  # the package's own way is ignored
    pairs = [*PAIRS, ("Thanks!", "Thank you!"), ("  naïve café ☕ ", "two\nlines"), ("same", "same")]
    expected = (oracle.score(*map(list, zip(*pairs, strict=True)))[2] - encoder.baseline) / (1 - encoder.baseline)
    assert BertScore(encoder, CPU)(pairs) == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_default_reward_does_not_move_with_a_librarys_version(downloaded):
    score = BertScore(Encoder.named(downloaded("FacebookAI/roberta-large")), CPU)
    assert score.tokenise(["Hello there"])[0] == [[0, 20920, 89, 2]]
    print(score(list(BLIND_SPOTS)))
    assert score(list(BLIND_SPOTS)) == pytest.approx(list(BLIND_SPOTS.values()), abs=6e-4)
    assert score([("", "hello")]) == pytest.approx([-4.925074], abs=1e-5)


def test_an_empty_text_earns_nothing(raw):
    assert BertScore(raw, CPU)([("", "hello"), ("  ", "hello"), ("hello", "hello"), ("hello", ""), ("", "")]) == [
        0,
        0,
        1,
        0,
        0,
    ]


def test_each_pair_keeps_its_score_in_any_order_batch_or_cache(raw):
    pairs = [("hi", "word " * 40), ("word " * 40, "hi"), ("x", "x"), *PAIRS]
    alone = {pair: BertScore(raw, CPU)([pair])[0] for pair in pairs[:6]}
    score, draw = BertScore(raw, CPU, cache_bytes=3000), random.Random(0)
    for size in (2, 7, len(pairs)):
        chosen = draw.sample([*alone, *draw.sample(pairs, size)], size + 6)
        found = dict(zip(chosen, score(chosen), strict=True))
        assert {pair: found[pair] for pair in alone} == pytest.approx(alone, abs=1e-5)


def test_each_distinct_text_is_embedded_once(raw):
    score, rows = BertScore(raw, CPU), []
    score.encoder.model.register_forward_hook(lambda module, inputs, output: rows.append(output[0].shape[1]))
    score([("a", "b"), ("a ", "c"), ("c", "b")])
    score([("b", "a")])
    assert sum(rows) == sum(map(len, score.tokenise(["a", "b", "c"])[0]))


def test_a_very_long_text_is_cut_to_the_encoders_positions(raw):
    score = BertScore(raw, CPU)
    assert len(score.tokenise(["word " * 2000])[0][0]) == 64
    assert 0 < score([("word " * 2000, "hi")])[0] < 1


def test_the_encoders_own_markers_in_a_text_stay_text(raw):
    assert not {0, 1, 2} & set(BertScore(raw, CPU).tokenise(["<s> <pad> </s>"])[0][0][1:-1])


def test_bf16_scores_near_the_threshold_are_settled_in_fp32(raw):
    example = chat("hi", TEXTS[0]).answered(lambda turn: [Candidate(turn, n, text) for n, text in enumerate(TEXTS)])
    exact = Scorer(raw, CPU).score([example])[0].candidates
    threshold, scorer = exact[3].bertscore + 1e-5, Scorer(raw, replace(CPU, dtype=torch.bfloat16))
    settled = scorer.rescore(scorer.score([example]), threshold)[0].candidates
    assert [c.bertscore > threshold for c in settled] == [c.bertscore > threshold for c in exact]
    assert not settled[3].approximate
    assert settled[0].approximate


def test_a_reward_is_a_weighted_sum_and_a_click_is_strict():
    rule = RewardRule({"bertclick": 2, "bertscore": 1, "m:f": -0.5}, 0.6)
    at, above = (Candidate(1, 0, "x", bertscore=score, measures={"m:f": 4}) for score in (0.6, 0.7))
    assert [rule.reward(at), rule.reward(above), rule.score(above)] == pytest.approx([-1.4, 0.7, 0.1])


@pytest.mark.parametrize(("name", "fault"), [("fragile", "raised KeyError"), ("undefined", "returned nan")])
def test_a_failing_reward_function_names_the_row(name, fault, monkeypatch):
    monkeypatch.setenv("TOY_BREAKS_ON", "hi")
    with pytest.raises(UserError, match=f"dialogue c7, message 2, the gold reply.*{fault}"):
        MetricSet([RewardFunction(f"tests.support.toy:{name}")], CPU, None)(
            [chat("hi", "ok", id="c7").answered(lambda _: [])]
        )


@pytest.mark.parametrize(
    "name", ["no_such_module:f", "tests.support.toy:missing", "tests.support.toy:GOOD", "math:sqrt"]
)
def test_a_reward_that_cannot_be_called_is_refused(name):
    with pytest.raises(UserError, match=name):
        RewardFunction(name).load()
