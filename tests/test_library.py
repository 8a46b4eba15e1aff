"""offrl as a library: objects in place of files, and what installed packages add."""

import re

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

import offrl
from offrl.core.errors import UserError
from offrl.data.in_memory import write_chats
from offrl.pipeline.job_file import load_job
from tests.support import toy

CHATS = [
    {"id": str(n), "messages": [{"role": "user", "content": f"{n} é"}, {"role": "assistant", "content": "007"}]}
    for n in range(3)
]
ROWS = [{"Ticket ID": int(c["id"]), "Speaker": m["role"], "Text": m["content"]} for c in CHATS for m in c["messages"]]


@pytest.mark.parametrize(
    "data",
    [
        iter(CHATS),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).set_index("Ticket ID"),
        Dataset.from_list(CHATS),
        Dataset.from_list(CHATS).to_pandas(),
        DatasetDict(train=Dataset.from_list(ROWS)),
    ],
    ids=["iterator", "frame", "indexed frame", "dataset", "frame of arrays", "splits"],
)
def test_objects_are_read_as_their_files_would_be(data, tmp_path):
    write_chats(data, tmp_path)
    assert list(offrl.read(tmp_path)) == CHATS


@pytest.mark.parametrize("data", ["chats.csv", {"messages": []}, 7])
def test_other_objects_are_refused(data, tmp_path):
    with pytest.raises(UserError, match="a list of dialogues"):
        write_chats(data, tmp_path)


def test_a_run_takes_chats_in_memory_and_a_plain_function_and_resumes(toy_job, toy_run, tmp_path, caplog):
    job = toy_job(tmp_path, reuse=[str(toy_run)], methods={"tf_top": {"lr": 2e-3, "gold": False}})
    folder = job["data"].pop("path")
    data = {split: list(offrl.read(f"{folder}/{split}.jsonl")) for split in ("train", "dev", "test")}
    wanted = toy.BAD

    def reward(context, candidate, gold):
        return float(candidate == wanted)

    results = offrl.run(job, data=data, reward=reward)
    assert toy.first_reply(tmp_path / "models/tf_top") == toy.BAD
    caplog.clear()
    with caplog.at_level("INFO", "offrl"):
        assert offrl.run(job, data=data, reward=reward)["methods"] == results["methods"]
    assert re.search(r"(\d+) of \1 stages are already done", caplog.text)


def test_score_gives_what_the_command_does(tiny_encoder):
    options = {"encoder": str(tiny_encoder), "layer": 2, "baseline": 0.5, "threshold": 0.6}
    same, other = offrl.score(["It is 4 days", "It is 5 days"], ["It is 4 days"] * 2, **options)
    assert same == {"bertscore": 1, "click": 1, "strict_click": 1}
    assert (other["click"], other["strict_click"]) == (1, 0)
    for arguments, more in [(("a", "a"), {}), ((["a"], []), {}), (([1], ["a"]), {}), ((["a"], ["a"]), {"kind": "x"})]:
        with pytest.raises(UserError):
            offrl.score(*arguments, **options, **more)


def test_an_installed_package_adds_a_method_and_a_reward(toy_job, toy_run, tmp_path, monkeypatch):
    package = tmp_path / "site/extras-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: extras\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[offrl.methods]\ngap = tests.support.toy:squared_gap\n[offrl.rewards]\nkindness = tests.support.toy:helpful\n"
    )
    job = toy_job(tmp_path / "run", reuse=[str(toy_run)], methods={"gap": {"lr": 1e-3, "options": {"beta": 0.1}}})
    with pytest.raises(UserError, match="unknown method `gap`"):
        load_job(job)
    monkeypatch.syspath_prepend(package.parent)
    offrl.run(job, ["reward.kind=kindness"])
    assert toy.first_reply(tmp_path / "run/models/gap") == toy.GOOD
    assert load_job(tmp_path / "run/job.yaml").methods["gap"].loss == "tests.support.toy:squared_gap"
