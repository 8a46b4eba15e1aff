"""A list of sources, and the job that follows a live model."""

import json
import shutil
import zipfile
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import yaml

import offrl
from offrl.cli.commands.forget import forget
from offrl.core.config.data import Data
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import Event
from offrl.core.storage.folder import Folder
from offrl.data.customers import Identity
from offrl.data.dialogue import CUSTOMER, Dialogue, Message
from offrl.data.splits import Splitter
from offrl.data.text.cleaning import Cleaning
from offrl.pipeline.job_file import load_job
from offrl.pipeline.ray.packaging import JOB_FILE, package
from offrl.pipeline.retraining import next_job
from offrl.suggest.guard_file import stored_guard
from tests.support import toy


def write_log(path, count):
    rows = []
    for number in range(count):
        context = [{"role": "user", "content": toy.QUESTIONS[number % 3]}]
        turn = {"conversation": f"c{number}", "model": "live", "group": None, "context": context}
        turn |= {"sent_reply": toy.GOOD, "fields": {"plan": "gold"}}
        time = (datetime(2026, 1, 5) + timedelta(hours=number)).isoformat()
        rows += [json.loads(line) | {"time": time} for line in Event.of([toy.GOOD], 0, turn).lines.splitlines()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def splits_of(**data):
    return Counter((split, each.id[0]) for split, each in Splitter(Data(**data), Cleaning()))


def test_in_a_list_named_files_keep_their_splits_and_the_others_are_cut(tmp_path):
    chats, log = str(toy.write_corpus(tmp_path / "chats")), write_log(tmp_path / "log.jsonl", 72)
    found = splits_of(path=[chats, log], days={"train": 1, "dev": 1, "test": 1})
    assert found == {
        ("train", "t"): 66,
        ("dev", "d"): 11,
        ("test", "t"): 11,
        ("train", "c"): 23,
        ("dev", "c"): 24,
        ("test", "c"): 25,
    }
    files = [f"{chats}/train.jsonl", f"{chats}/test.jsonl"]
    assert splits_of(path=files) == splits_of(path=f"{chats}/t*.jsonl")


def test_a_list_is_read_from_the_command_line_checked_and_shipped(tmp_path):
    chats, log = toy.write_corpus(tmp_path / "chats"), write_log(tmp_path / "log.jsonl", 3)
    job = load_job({"out": "s3://bucket/run"}, [f"data.path=[{chats}, {log}]"])
    assert job.data.paths == (str(chats), log)
    assert load_job({"out": "a"}, ["data.path=[ab]/x[12]"]).data.path == "[ab]/x[12]"
    with pytest.raises(UserError, match=r"data\.path: a password"):
        load_job({"out": "a", "data": {"path": [log, "s3://me:secret@bucket/chats"]}})
    with package(job, "job.yaml", [], []) as packed:
        zipfile.ZipFile(packed.archive).extractall(tmp_path / "there")
    paths = yaml.safe_load((tmp_path / "there" / JOB_FILE).read_text())["data"]["path"]
    assert splits_of(path=[str(tmp_path / "there" / path) for path in paths]) == splits_of(path=job.data.path)


def test_the_next_click_model_keeps_chats_that_are_gone_with_their_bank_cleaning_and_grounding(toy_job, tmp_path):
    chats = toy.write_corpus(tmp_path / "chats")
    for file in chats.iterdir():
        file.write_text(file.read_text().replace('{"id"', '{"plan": "basic", "id"'))
    (tmp_path / "articles.jsonl").write_text(json.dumps({"id": "a", "title": "parcel late", "text": "wait a week"}))
    first = toy_job(tmp_path / "first", data={"path": str(chats)}, methods=["click", "control"], suggest={})
    first |= {
        "clean": {"handles": True},
        "grounding": {"fields": ["plan"], "articles": str(tmp_path / "articles.jsonl")},
    }
    offrl.run(
        first, ["reward.kind=bertclick", "reward.threshold=0.9", "candidates.share=0.5", "evaluate.perplexity=null"]
    )
    shutil.rmtree(chats)
    (tmp_path / "articles.jsonl").unlink()
    live = shutil.copytree(tmp_path / "first/models/click", tmp_path / "live")
    log = write_log(tmp_path / "log.jsonl", 40)
    with pytest.raises(UserError, match="--run"):
        next_job(str(live), log, "out", 0.25)
    job, label = next_job(str(live), log, str(tmp_path / "second"), 0.25, str(tmp_path / "first"))
    results = offrl.run(job)
    assert (label, set(results["tests"]), results["setup"]["turns"]) == ("click", {"tf", "click"}, 10)
    assert (
        "live" in results["methods"]
        and "the model that agents have now" in (tmp_path / "second/report.html").read_text()
    )

    models = [offrl.load(each) for each in (live, tmp_path / "second/models/click")]
    asked = [
        model.suggest([{"role": "user", "content": "parcel late"}], 3, fields={"plan": "basic"}) for model in models
    ]
    assert [{each["text"] for each in found} for found in asked] == [set(toy.REPLIES)] * 2
    assert asked[1][0]["sources"] == ["a"] and models[0].cleaning == models[1].cleaning
    assert Counter(each["fields"]["plan"] for each in offrl.read(tmp_path / "second")) == {"basic": 77, "gold": 30}

    write_log(tmp_path / "log.jsonl", 80)  # the same log, grown
    third, _ = next_job(str(tmp_path / "second/models/click"), log, "third", 0.25)
    found = splits_of(**third["data"])
    assert (found.total(), found["test", "c"]) == (77 + 80, 20)


def test_a_small_log_and_the_live_models_own_run_are_refused(toy_run, tmp_path):
    model = str(toy_run / "models/dt")
    with pytest.raises(UserError, match="has 3 conversation"):
        next_job(model, write_log(tmp_path / "log.jsonl", 3), "out", 0.3)
    with pytest.raises(UserError, match="own run"):
        next_job(model, write_log(tmp_path / "log.jsonl", 30), str(toy_run), 0.3)


def test_a_customer_counts_once_and_a_forgotten_chat_stays_out_through_every_generation(toy_job, tmp_path):
    said = {"role": "user", "content": "I am Zorblat, at z@example.com"}
    chats = toy.write_corpus(tmp_path / "chats")
    with (chats / "train.jsonl").open("a") as file:
        print(json.dumps({"id": "z", "messages": [said, {"role": "assistant", "content": "hi"}]}), file=file)
    offrl.run(toy_job(tmp_path / "0", data={"path": str(chats)}, base={"epochs": 1}), ["evaluate.perplexity=null"])
    forget({"c5"}, [str(tmp_path / "0")])
    theirs = {"context": [said], "fields": {CUSTOMER: Identity.of(Dialogue("", (Message(**said),))).pseudonym([])}}
    for week in (1, 2):
        log = Path(write_log(tmp_path / f"{week}.jsonl", 12))
        first, *rest = map(json.loads, log.read_text().replace(toy.QUESTIONS[1], f"week {week}").splitlines())
        first |= theirs | {"conversation": f"z{week}", "context": [said | {"content": f"Zorblat again {week}"}]}
        log.write_text("\n".join(map(json.dumps, [first, *rest])))
        job, _ = next_job(str(tmp_path / f"{week - 1}/models/tf"), str(log), str(tmp_path / str(week)), 0.2)
        offrl.run(job, ["suggest.models=[]", "data.dev_share=0.001"])
    learnt = [dialogue for _, dialogue in Splitter(Data(path=str(tmp_path / "2")), Cleaning(), fields=())]
    assert len({each.customer for each in learnt if each.id[0] == "z"}) == 1 < sum(each.id[0] == "z" for each in learnt)
    assert "zorblat" not in stored_guard(Folder.at(tmp_path / "2/models/tf")).common
    assert "c5" not in {each.id for each in learnt}
