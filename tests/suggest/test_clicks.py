"""A desk whose agents say one thing in three ways, so that the likeliest wording is not the likeliest click."""

import json

import pytest
import torch

import offrl
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import CLICK_LOGIT, Candidate
from offrl.data.shards import Shard, write_dialogues
from offrl.evaluation.turns import read_run
from offrl.rewards.bank_scores import bank_replies
from offrl.rewards.click_labels import ClickLabels, soft_click
from offrl.suggest.click_head import ClickBank
from offrl.training.methods.bank_fitting import fitted_offset
from tests.support import tiny, toy
from tests.support.commands import lines

THRESHOLD = 0.6


def wordings(question):
    return [f"{start} {toy.ANSWERS[question]} {toy.ANSWERS[question]} for you" for start in "xzq"]


def asking(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def run(tmp_path_factory, toy_job):
    folder = tmp_path_factory.mktemp("clicks")
    (folder / "chats").mkdir()
    for split, count in {"train": 162, "dev": 27, "test": 81}.items():
        with (folder / "chats" / f"{split}.jsonl").open("w") as file:
            for number in range(count):
                question = toy.QUESTIONS[number % 3]
                replies = [toy.USUAL] * 3 + wordings(question) * 2
                messages = [*asking(question), {"role": "assistant", "content": replies[number // 3 % 9]}]
                print(json.dumps({"id": f"{split}{number}", "messages": messages}), file=file)
    job = toy_job(
        folder / "run",
        data={"path": str(folder / "chats")},
        context={"max_new_tokens": 32},
        base={"epochs": 12, "lr": 5e-3, "batch": 20, "validate_every": 12},
        candidates={"count": 2, "share": 0.3},
        methods={"click": {"epochs": 3, "lr": 1e-3, "batch": 12}},
        evaluate={"top_k": 3, "resamples": 1000, "perplexity": None, "typing": ["click"], "rankers": ["click"]},
        suggest={"models": ["click"], "evaluate": True},
    )
    job["reward"] |= {"kind": "bertclick", "threshold": THRESHOLD}
    return folder / "run", offrl.run(job)


def test_the_head_and_the_word_baseline_find_the_meaning_that_greedy_decoding_misses(run):
    out, results = run
    _, turns = read_run(Folder.at(out))
    assert set(turns.replies["tf"]) == {toy.USUAL}
    assert results["verdict"]["beat_tf"] == ["click"]
    for label in ("click", "words"):
        assert results["methods"][label]["bertclick"]["mean"] > 0.55
        assert results["methods"][label]["bertclick@2"]["mean"] == 1  # the second covers what the first does not
    assert results["rankers"]["click"]["bertclick"]["mean"] > results["rankers"]["random"]["bertclick"]["mean"]
    assert "surest_quarter" in results["usefulness"]["methods"]["click"]


def test_serving_shows_what_was_evaluated_with_a_true_confidence(run):
    out, results = run
    model = offrl.load(out / "models/click")
    _, turns = read_run(Folder.at(out))
    for index, question in enumerate(toy.QUESTIONS):
        first, second = model.suggest(asking(question), 2)
        assert (first["text"], second["text"]) == (turns.replies["click"][index], toy.USUAL)
        assert first["confidence"] == pytest.approx(0.65, abs=0.15)
    served = results["suggestions"]["click"]["best_of"]
    assert served["1"]["mean"] == results["methods"]["click"]["bertclick"]["mean"]
    (evaluated,) = lines("evaluate", out / "models/click", out.parent / "chats/test.jsonl", "--top-k", 2)
    assert evaluated["bertclick"]["mean"] == served["1"]["mean"]


def test_typing_blocking_and_a_confidence_limit_apply_to_the_bank(run):
    chat = asking(toy.QUESTIONS[0])
    model = run[0] / "models/click"
    completed = [each["text"] for each in offrl.load(model).suggest(chat, typed="Ple")]
    assert "Please wait" in completed and all(text.startswith("Ple") for text in completed)
    assert offrl.load(model, block=["tracking"]).suggest(chat, 1)[0]["text"] == toy.USUAL
    assert offrl.load(model, min_confidence=0.95).suggest(chat) == []
    assert offrl.load(model, approved=["go away", toy.USUAL]).suggest(chat, 1)[0]["text"] == toy.USUAL


def test_completion_saves_keys_in_the_replay_and_offers_only_what_is_sure(run):
    out, results = run
    saved = results["typing"]["saved"]
    assert saved["click"]["mean"] > 0.75 and saved["ngram"]["mean"] > 0.6
    model = offrl.load(out / "models/click")
    chat = asking(toy.QUESTIONS[0])
    assert model.complete(chat, "x tra")["text"] == "cking it tracking it for you"
    assert model.complete(chat, "", sure=0.9) is None
    assert offrl.load(out / "models/click", block=["for you"]).complete(chat, "x tra")["text"].endswith("it for")
    assert offrl.load(out / "models/click", approved=["Hello"]).complete(chat, "x tra") is None


def test_keystrokes_as_the_aim_prefer_a_longer_reply_that_is_a_little_less_likely():
    replies = ["Ok", "I have sent a new one today"]
    logits = torch.logit(torch.tensor([0.5, 0.2]))
    firsts = [ClickBank(replies, torch.eye(2), aim).listed(0, logits, 1)[0].text for aim in ("clicks", "keystrokes")]
    assert firsts == replies


def test_a_generated_reply_is_shown_when_it_is_likelier_and_never_beside_its_twin():
    chooser = ClickBank(["One moment.", "Thanks"], torch.eye(2), "clicks")
    written = [Candidate(0, 0, text, measures={CLICK_LOGIT: 1.0}) for text in ("Order 44 has shipped", "one moment")]
    found = chooser.ordered([*chooser.listed(0, torch.tensor([0.0, -1.0]), 2), *written], 3)
    assert [reply.text for reply in found] == ["Order 44 has shipped", "One moment.", "Thanks"]


def test_labels_overlap_and_offsets_by_hand():
    assert (soft_click(0.6, 0.6), soft_click(0.65, 0.6)) == pytest.approx((0.5, 0.7311), abs=1e-4)
    labels = ClickLabels(["a", "b"], 0.6, [{"a": 1, "b": 1}, {"a": 1}, {"a": 1}, {"a": 1, "c": 1}])
    assert labels.overlap.tolist() == [[1, 1], [0.25, 1]]
    clicks = torch.tensor([1.0, 0, 0, 0]).repeat(1000)
    assert fitted_offset(torch.zeros(4000), clicks) == pytest.approx(-1.0986, abs=0.01)
    assert fitted_offset(torch.zeros(0), torch.zeros(0)) == pytest.approx(0, abs=1e-6)
    assert labels.codes(2).is_contiguous()  # or DeepSpeed could not send it
    with pytest.raises(UserError, match="no bank"):
        ClickLabels.of([], 0.6)


def test_the_bank_holds_no_wording_that_only_one_customer_saw(tmp_path):
    texts = ["your refund is sent"] * 3 + ["your parcel is late"] * 3 + ["your refund is late", "your insulin is late"]
    name = write_dialogues(Folder.at(tmp_path), [tiny.chat(f"hi {n}", text) for n, text in enumerate(texts)])
    assert set(bank_replies([Shard(name, len(texts), Folder.at(tmp_path))], 9)) == set(texts[:-1])
