"""`offrl generate`, in this process."""

import hashlib
import json
import os
import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest

import offrl
from offrl.cli.commands.estimate import estimate
from offrl.core.config.data import Reading
from offrl.core.errors import UserError
from offrl.core.redaction import redacted
from offrl.data.files import sources
from offrl.data.formats.names import Reader
from offrl.data.reading import in_parts, read_source
from offrl.pipeline.stages.generate import Generate
from offrl.rewards.scoring import Scorer
from tests.support import toy
from tests.support.interrupts import stop_at


@pytest.fixture
def job(toy_run, tmp_path):
    data = {"path": str(toy.write_corpus(tmp_path / "chats")), "shard_size": 10}
    where = {"model": str(toy_run / "models/tf"), "out": str(tmp_path / "made"), "data": data}
    return {"task": "generate", "candidates": {"count": 3}, "compute": {"runner": "in-process"}, **where}


def rows(job):
    found = pq.read_table(f"{job['out']}/candidates", columns=["dialogue_id", "turn", "rank", "text", "bertscore"])
    return sorted((*list(row.values())[:4], round(row["bertscore"], 3)) for row in found.to_pylist())


def test_a_dataset_has_every_turn_once_and_a_manifest_that_vouches_for_it(job, tmp_path):
    manifest = offrl.run(job)
    assert manifest["counts"] == {"dialogues": 88, "turns": 88, "candidates": 264, "quarantined": 0}
    assert set(Counter(row[:3] for row in rows(job)).values()) == {1}
    assert ("train-0", 1, 0, toy.USUAL, 1.0) in rows(job)
    assert json.loads((tmp_path / "made/manifest.json").read_text()) == {"format": 1, **manifest}
    for name, entry in manifest["shards"].items():
        for part, file in entry["files"].items():
            assert hashlib.sha256((tmp_path / "made" / part / name).read_bytes()).hexdigest() == file["sha256"]
    assert {path.name for path in (tmp_path / "made").iterdir()} == {"manifest.json", "dialogues", "candidates"}


@pytest.mark.parametrize(("owner", "name"), [(Generate, "apply"), (Scorer, "score")])
def test_after_a_crash_only_the_unfinished_work_is_done(job, tmp_path, monkeypatch, owner, name):
    offrl.run(whole := job | {"out": str(tmp_path / "whole")})
    generated, _ = stop_at(monkeypatch, Generate, "apply", None), stop_at(monkeypatch, owner, name, 4)
    with pytest.raises(KeyboardInterrupt):
        offrl.run(job)
    with pytest.raises(UserError, match="not finished"):
        offrl.read(job["out"])
    assert len(offrl.run(job)["shards"]) == len(generated) == 11
    assert rows(job) == rows(whole)


@pytest.mark.parametrize("with_ids", [True, False])
def test_new_dialogues_cost_only_themselves_wherever_they_are_put(job, tmp_path, monkeypatch, with_ids):
    path = tmp_path / "chats/train.jsonl"
    old = [json.loads(line) for line in path.read_text().splitlines()]
    new = [{"id": f"new-{n}", "messages": old[n]["messages"]} for n in range(3)]

    def write(dialogues):
        path.write_text(
            "\n".join(json.dumps(each if with_ids else {"messages": each["messages"]}) for each in dialogues)
        )

    write(old)
    offrl.run(job)
    write([new[0], *old[:30], new[1], *old[30:], new[2]])
    generated = stop_at(monkeypatch, Generate, "apply", None)
    assert offrl.run(job)["counts"]["turns"] == offrl.run(job)["counts"]["turns"] == 91
    assert len(generated) == 1


def test_damaged_shards_are_made_again_and_never_trained_on(job, tmp_path):
    offrl.run(job)
    expected, first, second = rows(job), *sorted((tmp_path / "made/candidates/train").iterdir())[:2]
    os.truncate(first, 200)
    os.truncate(tmp_path / "made/dialogues/train" / second.name, 200)
    with pytest.raises(UserError, match="does not match its checksum"):
        list(offrl.read(job["out"]))
    assert offrl.run(job)["counts"]["turns"] == 88
    assert rows(job) == expected
    content = first.read_bytes()
    first.write_bytes(content[:50] + bytes([content[50] ^ 1]) + content[51:])
    with pytest.raises(UserError, match=f"Delete candidates/train/{first.name}"):
        list(offrl.read(job["out"]))


def test_bad_rows_are_set_aside_with_their_reasons_up_to_a_share(job, tmp_path):
    path = tmp_path / "chats/train.jsonl"
    bad = ["{oops", '{"messages": [{"role": "wizard", "content": "hi"}]}', "7"]
    path.write_text(f"{bad[0]}\n{path.read_text()}{bad[1]}\n{bad[2]}\n")
    with pytest.raises(UserError, match=r"3 of 91 rows are bad.*quarantine\.jsonl"):
        offrl.run(job, ["max_bad_share=0.03"])
    assert not list(tmp_path.glob("made/**/*.parquet"))
    assert offrl.run(job)["counts"] == {"dialogues": 88, "turns": 88, "candidates": 264, "quarantined": 3}
    found = [json.loads(line) for line in (tmp_path / "made/quarantine.jsonl").read_text().splitlines()]
    assert [each["row"] for each in found] == [bad[0], *map(json.loads, bad[1:])]
    assert "line 1: not one whole JSON" in found[0]["reason"]
    assert "line 68" in found[1]["reason"]
    path.write_bytes(path.read_bytes() + b'{"messages": "caf\xe9"}\n' * 9)
    with pytest.raises(UserError, match="12 of 100"):
        offrl.run(job)
    assert "line 70: not UTF-8" in (tmp_path / "made/quarantine.jsonl").read_text()
    assert len(list(offrl.read(job["out"]))) == 88


def test_with_readers_generation_starts_before_the_last_file_is_read(job, tmp_path, monkeypatch):
    offrl.run(whole := job | {"out": str(tmp_path / "whole")})
    (tmp_path / "chats/z.jsonl").write_text("{oops\n" * 50)
    with pytest.raises(UserError, match="50 of 138 rows are bad"):
        offrl.run(job, ["compute.readers=1"])
    assert len(rows(job)) == 4 * 80  # every full shard was finished, and is kept
    generated = stop_at(monkeypatch, Generate, "apply", None)
    assert offrl.run(job, ["compute.readers=1", "max_bad_share=0.5"])["counts"]["quarantined"] == 50
    assert rows(job) == rows(whole)
    assert len(generated) == 3


def test_readers_share_a_file_of_whole_chats_but_never_a_table(tmp_path):
    options = Reading()
    chats, table = tmp_path / "chats.jsonl", tmp_path / "table.jsonl"
    chats.write_text(
        "".join(json.dumps({"messages": [{"role": "user", "content": f"{n}"}]}) + "\n" for n in range(300))
    )
    table.write_text(json.dumps({"conversation": 1, "speaker": "agent", "text": "hi"}))
    parts = [list(read_source(part, Reader(options))) for part in in_parts(*sources(str(chats)), 3, options)]
    assert min(map(len, parts)) > 50
    assert sorted(each.id for part in parts for _, each in part) == sorted(each["id"] for each in offrl.read(chats))
    assert len(in_parts(*sources(str(table)), 3, options)) == 1


def test_a_folder_made_otherwise_is_refused(job, toy_run, tmp_path):
    offrl.run(job)
    moved = shutil.copytree(toy_run / "models/tf", tmp_path / "moved")
    assert offrl.run(job, [f"model={moved}"])["complete"]
    for change, message in [
        ("candidates.count=2", "made with count=3"),
        (f"model={toy_run / 'models/dt'}", "made with another model"),
        (f"out={moved}", "holds other files"),
    ]:
        with pytest.raises(UserError, match=message):
            offrl.run(job, [change])


@pytest.mark.parametrize(("baseline", "scores_again"), [(0.5, False), (0.4, True)])
def test_a_job_trains_from_a_dataset_without_generating(job, toy_job, tmp_path, baseline, scores_again):
    offrl.run(job)
    training = toy_job(tmp_path / "run", methods={"tf_top": {"lr": 2e-3}})
    training["reward"]["kind"] = {"tests.support.toy:helpful": 1, "bertscore": 0.01}
    results = offrl.run(training, [f"data.path={job['out']}", f"reward.baseline={baseline}"])
    steps = {title.split()[0] for title in results["seconds"] if title.endswith("for train")}
    assert steps == {"load", "reward", "score" if scores_again else "rescore"}
    assert results["setup"]["data"]["train"]["dialogues"] == 66
    assert results["methods"]["tf_top"]["reward"]["mean"] > 0.99
    with pytest.raises(UserError, match="holds 3 candidates"):
        offrl.run(training, [f"data.path={job['out']}", "candidates.count=4"])


def test_an_estimate_covers_every_stage_left_and_writes_nothing(job, toy_job, toy_run, tmp_path):
    methods = {"dt": {}, "long": {"kind": "dt", "epochs": 9}, "quark": {"rounds": 2}, "ppo": {}}
    found = estimate(toy_job(tmp_path / "run", methods=methods, reuse=[str(toy_run)], seeds=[0, 1]), [], 2)
    assert {"train dt", "train dt.seed1", "train quark", "train ppo", "generate ppo on test"} <= found.seconds.keys()
    assert "train long" in found.seconds
    assert "train tf" not in found.seconds
    assert min(found.seconds.values()) > 0
    large = estimate(job, ["compute.runner=ray", "compute.gpus=0"], 4)
    assert f"cost {sum(large.seconds.values()):,.2f}" in large.describe(3600)
    assert {path.name for path in tmp_path.iterdir()} == {"chats"}


def test_an_estimate_needs_no_stock_reply_in_its_sample(toy_job, tmp_path):
    job = toy_job(tmp_path / "run", methods={"tf_top": {"candidates": {"search": "logs"}}})
    found = estimate(job, ["reward.threshold=1"], 2)
    assert any(title.startswith("mine") for title in found.seconds)


def test_secrets_are_hidden_from_text(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "whatever")
    text = "Cannot read https://me:pw@host/a.csv?X-Amz-Signature=12&b=3 with hf_abcdefgh, whatever s3://b/log?.csv"
    assert redacted(text) == "Cannot read https://[hidden]@host/a.csv?[hidden] with [hidden], whatever s3://b/log?.csv"
