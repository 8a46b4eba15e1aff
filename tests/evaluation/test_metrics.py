"""The strict click, perplexity and BLEURT, alone and in a job."""

import json
import math
import re
import shutil
from contextlib import ExitStack

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import offrl
from offrl.data.dialogue import Candidate
from offrl.data.text.contradiction import contradiction
from offrl.evaluation.metrics.catalogue import Perplexity
from offrl.evaluation.metrics.measuring import Measured
from offrl.models.hardware import CPU
from offrl.rewards.bleurt import Bleurt
from offrl.rewards.rule import CONSISTENT, RewardRule
from tests.support import toy
from tests.support.tiny import chat


@pytest.mark.parametrize(
    ("candidate", "gold", "kind"),
    [
        ("Yes", "No", "polarity"),
        ("Your refund is $40.", "Your refund is $95.", "number"),
        ("It will arrive on Monday.", "It will arrive on Friday.", "date"),
        ("You can return this item.", "You cannot return this item.", "polarity"),
        ("Thank you, Maria.", "Thank you, David.", "name"),
        ("thanks maria", "thanks david!", "name"),
        ("That isn’t possible.", "That is possible.", "polarity"),
        ("It leaves at 5 pm.", "It leaves at 5am.", "date"),
        ("It takes one day.", "It takes two days.", "number"),
        ("Your reference is AB12CD.", "Your reference is XY98ZW.", "number"),
        ("It takes seven days and $1,200.00.", "It takes 7 days and 1200 dollars.", None),
        ("It leaves at 09:15.", "It leaves at 9:15 on Friday.", None),
        ("Thank you, Maria.", "thank you maria", None),
        ("Thank you.", "Thank you, David.", None),
        ("No problem, have a nice day!", "Sure, have a nice day!", None),
        ("May I have your name?", "Can I have your name today?", None),
        ("I can't do that.", "I am unable to do that.", None),
        ("", "Hello", None),
        ("Sorry for not refunding it", "Sorry for refunding it", "polarity"),
        ("It doesnt ship", "It does ship", "polarity"),
        ("twenty dollars", "twenty thousand dollars", "number"),
        ("twenty-five, or two hundred", "25, or 200", None),
        ("Your reference is : QWHXTRLP.", "Your reference is : 7GAWK763.", "number"),
    ],
)
def test_what_counts_as_a_contradiction(candidate, gold, kind):
    assert contradiction(candidate, gold) == contradiction(gold, candidate) == kind


def test_a_contradiction_earns_no_strict_reward():
    rule = RewardRule({"strict_click": 1}, 0.6)
    sound, wrong = (Candidate(1, 0, "", bertscore=0.9, measures={CONSISTENT: value}) for value in (1, 0))
    assert [rule.reward(sound), rule.score(sound), rule.reward(wrong), rule.score(wrong)] == [1, 0.9, 0, 0]


def judged(judge, texts, gold="please wait"):
    with ExitStack() as stack:
        return judge.open(CPU, stack)([(chat("hi", gold), Candidate(1, 0, text)) for text in texts])


def stock_perplexity(source, text):
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(text).input_ids]])
    return AutoModelForCausalLM.from_pretrained(source)(ids, labels=ids).loss.exp().item()


@pytest.mark.parametrize("real", [False, True])
def test_perplexity_is_that_of_stock_transformers(tiny_model, downloaded, real):
    source = downloaded("openai-community/gpt2") if real else str(tiny_model(spread=0.2))
    texts = ["How can I help you?", "How can we help?", "How can I help you?"]
    *found, empty = judged(Perplexity(source), [*texts, " "])
    assert found == pytest.approx([stock_perplexity(source, text) for text in texts], rel=1e-3)
    assert math.isnan(empty)


def test_the_best_perplexity_of_several_is_the_lowest():
    turn = [Candidate(1, n, "x", bertscore=0, measures={"perplexity": p}) for n, p in enumerate([math.nan, 9, 4, 7])]
    columns = Measured(RewardRule({"bertclick": 1}, 0.6), [0], ["x"], [turn]).columns()
    assert [columns[f"perplexity@{k}"][0] for k in (2, 3, 4)] == [9, 4, 4]


def test_bleurt_is_the_checkpoints_output_for_gold_then_candidate(tiny_cross_encoder):
    source, texts = tiny_cross_encoder("bleurt"), [toy.GOOD, "", "go away " * 99]
    model, tokenizer = (kind.from_pretrained(source) for kind in (AutoModelForSequenceClassification, AutoTokenizer))
    options = {"return_tensors": "pt", "truncation": True, "max_length": 66}
    expected = [model(**tokenizer(["please wait"], [text], **options)).logits.item() for text in texts]
    assert judged(Bleurt(source), texts) == pytest.approx(expected, abs=1e-5)
    assert len(set(expected)) == 3


def test_bleurt_20_loads_from_its_usual_pytorch_port(tiny_cross_encoder, tmp_path):
    """Its layout is that of the `bleurt-pytorch` package, and its vocabulary is SentencePiece's."""
    model = AutoModelForSequenceClassification.from_pretrained(tiny_cross_encoder("bleurt"))
    names = {"rembert.": "bleurt.", "embedding_hidden_mapping_in": "embedding_projection"}
    weights = {re.sub("|".join(names), lambda found: names[found[0]], key): v for key, v in model.state_dict().items()}
    torch.save(weights | {"bleurt.embeddings.position_ids": torch.arange(66)[None]}, tmp_path / "pytorch_model.bin")
    config = {key: value for key, value in model.config.to_dict().items() if "put_embedding" not in key}
    config |= {"model_type": "bleurt", "architectures": ["BleurtForSequenceClassification"], "embedding_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BleurtSPTokenizer"}')
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["please wait", toy.GOOD, "go away"]),
        model_prefix=tmp_path / "spm",
        vocab_size=30,
        hard_vocab_limit=False,
        control_symbols=["[CLS]", "[SEP]", "[PAD]", "[MASK]"],
        unk_piece="[UNK]",
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model"))
    first = [pieces["[CLS]"], *pieces.encode("please wait"), pieces["[SEP]"]]
    second = [*pieces.encode("go  away"), pieces["[SEP]"]]
    types = torch.tensor([[0] * len(first) + [1] * len(second)])
    expected = model(torch.tensor([first + second]), token_type_ids=types).logits.item()
    assert judged(Bleurt(str(tmp_path)), ["go  away"]) == pytest.approx([expected], abs=1e-5)


def test_a_metric_that_cannot_run_is_missing_with_its_reason(toy_job, toy_run, tiny_cross_encoder, tmp_path):
    assert "reward.bleurt names no model" in json.loads((toy_run / "results.json").read_text())["missing"]["bleurt"]
    job = toy_job(tmp_path / "run", reuse=[str(toy_run)])
    results = offrl.run(job, [f"evaluate.perplexity={tmp_path / 'none'}", f"reward.bleurt={tiny_cross_encoder()}"])
    assert "is not a model folder" in results["missing"]["perplexity"]
    assert "such as classifier.bias" in results["missing"]["bleurt"]
    assert {"bleu", "meteor", "perplexity", "bleurt"} & results["methods"]["tf"].keys() == {"bleu", "meteor"}
    assert "Perplexity is missing: evaluate.perplexity" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("sign", [1, -1])
def test_bleurt_as_a_reward_moves_the_model_its_way(toy_job, toy_run, tiny_cross_encoder, tmp_path, sign):
    checkpoint = shutil.copytree(tiny_cross_encoder("bleurt"), tmp_path / "bleurt")
    methods = {"grpo": {"lr": 3e-4, "rounds": 5}}
    job = toy_job(tmp_path / "run", reuse=[str(toy_run)], methods=methods)
    results = offrl.run(job, [f"reward.kind={{bleurt: {sign * 50}}}", f"reward.bleurt={checkpoint}"])
    assert sign * results["differences"]["grpo"]["bleurt"]["mean"] >= 0
    assert results["methods"]["tf"]["reward"]["mean"] == pytest.approx(
        sign * 50 * results["methods"]["tf"]["bleurt"]["mean"]
    )
    rounds = results["training"]["grpo"]
    assert rounds[-1]["reward"] > rounds[0]["reward"]


def test_the_strict_click_can_be_the_reward(toy_job, toy_run, tmp_path):
    job = toy_job(tmp_path, reuse=[str(toy_run)], methods={"mrt": {"epochs": 1}})
    results = offrl.run(job, ["reward.kind=strict_click", "reward.threshold=0.99"])
    assert results["verdict"]["metric"] == "strict_click"
    assert results["methods"]["tf"]["strict_click"]["mean"] == pytest.approx(5 / 11)
    assert results["strict"]["tf"] == {"clicks": 1, "gain": None}
