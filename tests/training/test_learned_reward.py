"""A selector in the main job: as a ranker, in suggestions, and as a reward."""

import json

import pytest

import offrl
from tests.support import toy
from tests.support.commands import lines

ASKED = [{"role": "user", "content": toy.QUESTIONS[0]}]


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """The toy chats, in which agents clicked only the good reply, and more questions that nobody answered."""
    folder = toy.write_corpus(tmp_path_factory.mktemp("logged"))
    shown = [{"text": text, "reward": int(text == toy.GOOD)} for text in toy.REPLIES]
    for split in ("train", "dev"):
        with (folder / f"{split}.jsonl").open("a") as stream:
            for number in range(33):
                asked = {"role": "user", "content": toy.QUESTIONS[number % 3]}
                draft = {"role": "assistant", "content": toy.BAD, "unsent": True, "shown": shown}
                print(json.dumps({"id": f"{split}{number}", "messages": [asked, draft]}), file=stream)
                print(json.dumps({"id": f"{split}-open{number}", "messages": [asked]}), file=stream)
    return folder


@pytest.fixture(scope="module", params=["clicks", pytest.param("pairs", marks=pytest.mark.long)])
def learned(request, toy_job, toy_run, tiny_cross_encoder, logged, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    selector = {
        "model": tiny_cross_encoder(),
        "length": 32,
        "lr": 5e-3,
        "epochs": 4,
        "batch": 16,
        "learns": request.param,
    }
    methods = {"grpo": {"lr": 3e-4, "rounds": 5}, "tf_top": {"lr": 2e-3, "gold": False, "candidates": {"count": 3}}}
    job = toy_job(out, data={"path": str(logged)}, selector=selector, methods=methods, candidates={"count": 0})
    changes = [f"model={toy_run / 'models/tf'}", "base=none", "reward.kind=learned", "reward.threshold=0.99"]
    return out, offrl.run(job, [*changes, "methods.tf_top.threshold=0.5"])


@pytest.mark.parametrize("label", ["grpo", "tf_top"])
def test_a_method_learns_what_was_clicked_and_the_fall_in_bertclick_is_flagged(learned, label):
    out, results = learned
    assert (toy.first_reply(out / "models/tf"), toy.first_reply(out / "models" / label)) == (toy.USUAL, toy.GOOD)
    assert results["verdict"]["metric"] == "bertclick"
    assert any(text.startswith(f"{label} raises the learned reward") for text in results["warnings"])


def test_the_selector_ranks_candidates_and_reports_its_calibration(learned):
    _, results = learned
    assert results["rankers"]["selector"]["bertclick"]["mean"] == pytest.approx(3 / 11)  # where the gold reply is good
    assert sum(band["suggestions"] for band in results["selector"]["calibration"]) == 44
    assert 0 < results["selector"]["auc"] < 1


def test_it_orders_generated_and_approved_suggestions(learned, tmp_path):
    model, ranker = learned[0] / "models/tf", learned[0] / "models/selector"
    first, *others = offrl.load(model, ranker=ranker).suggest(ASKED, 9)
    assert first["text"] == toy.GOOD
    assert first["confidence"] > 0.5 > next(each["confidence"] for each in others if each["text"] in toy.REPLIES)
    (tmp_path / "approved.txt").write_text("\n".join(toy.REPLIES))
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": ASKED}))
    (line,) = lines(
        "suggest", model, tmp_path / "chat.jsonl", "-k", 1, "--ranker", ranker, "--approved", tmp_path / "approved.txt"
    )
    assert line["suggestions"][0]["text"] == toy.GOOD


@pytest.mark.parametrize(
    ("learned", "label"),
    [("clicks", "quark"), pytest.param("pairs", "grpo", marks=pytest.mark.long)],
    indirect=["learned"],
)
def test_online_methods_learn_from_chats_that_have_no_gold_reply(learned, toy_job, toy_run, tmp_path, label):
    folder = toy.write_corpus(tmp_path / "chats", train=1)
    with (folder / "train.jsonl").open("a") as stream:
        stream.writelines(json.dumps({"id": str(number), "messages": ASKED}) + "\n" for number in range(40))
    settings = {"grpo": {"lr": 3e-4, "rounds": 5}, "quark": {"lr": 3e-3, "warmup": 0.3, "batch": 2, "threshold": 0.5}}
    selector = {"trained": str(learned[0] / "models/selector")}
    job = toy_job(tmp_path / "run", data={"path": str(folder)}, selector=selector, methods={label: settings[label]})
    results = offrl.run(job, [f"model={toy_run / 'models/tf'}", "base=none", "reward.kind=learned"])
    assert results["setup"]["data"]["train"] | {"fingerprint": 0} == {"dialogues": 41, "turns": 1, "fingerprint": 0}
    assert results["training"][label][-1]["updates"] >= 20
    assert results["differences"][label]["learned"]["low"] > 0.2
