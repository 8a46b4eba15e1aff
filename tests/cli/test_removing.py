"""`offrl prune` and `offrl forget`, checked by searching every stored file."""

import json
import logging
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import offrl
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import Event, FeedbackLog
from tests.support import toy
from tests.support.commands import said

SECRET = "zq@example.com"


def holding(folder, text):
    def content(path):
        return repr(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()

    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in content(path)]


@pytest.fixture
def job(toy_job, tmp_path):
    """The agent gives the secret in three training chats, so it recurs. A test chat has another."""
    folder = toy.write_corpus(tmp_path / "chats", train=22)
    for split, name, text in [*(("train", f"s{n}", SECRET) for n in range(3)), ("test", "held", "xylophone")]:
        messages = [{"role": "user", "content": "parcel late"}, {"role": "assistant", "content": text}]
        with (folder / f"{split}.jsonl").open("a") as stream:
            print(json.dumps({"id": name, "messages": messages}), file=stream)
    small = {"base": {"epochs": 1}, "context": {"max_new_tokens": 16}, "suggest": {"models": ["tf"], "calibrate": 1}}
    found = toy_job(tmp_path / "run", data={"path": str(folder), "shard_size": 11}, **small)
    found["evaluate"] |= {"perplexity": None}
    return found | {"clean": {"mask": []}}


def test_prune_removes_the_unmasked_text_and_its_models_and_nothing_that_is_used(job, caplog):
    out = Path(job["out"])
    offrl.run(job | {"methods": {"tf_all": {"epochs": 1}}})
    (unmasked,) = out.glob("stages/tf-*")
    assert len(holding(out, SECRET)) > 3
    with caplog.at_level(logging.WARNING):
        expected = offrl.run(job, ["clean.mask=[email]"])
    assert f"offrl prune {out}" in caplog.text
    assert "models/tf_all\n" in said("prune", out, "--dry-run")
    assert unmasked.exists()
    said("prune", out)
    assert (holding(out, SECRET), unmasked.exists(), [p.name for p in out.glob("models/*")]) == ([], False, ["tf"])
    assert "run   " not in said("run", out / "job.yaml", "--dry-run")
    assert offrl.run(out / "job.yaml")["methods"] == expected["methods"]
    assert said("prune", out).startswith("Removed 0 ")


@pytest.mark.parametrize("name", ["dialogues/chats.parquet", "stages/notes.txt", "sweep/old/notes.txt"])
def test_a_run_refuses_a_folder_whose_own_files_prune_would_remove(toy_job, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"would overwrite its {name.split('/')[0]}"):
        offrl.run(toy_job(tmp_path))


def test_prune_keeps_what_a_sweep_uses_and_refuses_an_unfinished_run(toy_copy):
    job, out = toy_copy / "job.yaml", f"out={toy_copy}"
    offrl.run(job, [out, "methods={}", "sweep={evaluate.top_k: [1, 2]}"])
    offrl.run(job, [out, "sweep={evaluate.top_k: [2], evaluate.resamples: [2000]}"])  # on the stages of a retired point
    said("prune", toy_copy)
    assert len(list(toy_copy.glob("sweep/*/results.json"))) == 1
    assert "run   " not in said("run", job, "--dry-run")
    (toy_copy / "run.json").write_text('{"format": 1}')
    with pytest.raises(UserError, match="Run its job to the end"):
        said("prune", toy_copy)


def test_forget_clears_a_run_and_the_next_run_does_not_bring_the_chats_back(job):
    out = job["out"]
    offrl.run(job)
    assert "learnt" not in said("forget", "held", "--from", out)
    assert holding(out, "xylophone") == []
    for name in ("s0", "s1", "s2"):  # they share a shard
        assert f"{out}/models/tf\n" in said("forget", name, "--from", out)
    assert holding(out, SECRET) == []
    assert offrl.load(f"{out}/models/tf").suggest([{"role": "user", "content": "hi"}], 1)[0]["confidence"] is None
    assert offrl.run(job)["setup"]["data"]["train"]["dialogues"] == 22
    assert holding(out, SECRET) == holding(out, "xylophone") == []
    with pytest.raises(UserError, match="has the id nobody"):
        said("forget", "nobody", "--from", out)


def test_forget_clears_a_dataset_and_a_log_that_is_being_written(job, toy_run, tmp_path):
    made = {"task": "generate", "model": str(toy_run / "models/tf"), "out": str(tmp_path / "made"), "data": job["data"]}
    made["compute"] = {"runner": "in-process"}
    before = offrl.run(made)["counts"]["dialogues"]
    log = FeedbackLog(tmp_path / "logs/clicks.jsonl")
    for name, text in [("s0", SECRET), ("other", "fine")]:
        log.append(Event.of([text], 0, {"conversation": name, "context": [], "sent_reply": text}))
    said("forget", "s0", "s1", "s2", "--from", made["out"], "--from", tmp_path / "logs/clicks.jsonl")
    log.append(Event.of(["later"], 0, {"conversation": "later", "context": [], "sent_reply": "later"}))
    assert [dialogue["id"] for dialogue in offrl.read(tmp_path / "logs/clicks.jsonl")] == ["other", "later"]
    assert len(list(offrl.read(made["out"]))) == offrl.run(made)["counts"]["dialogues"] == before - 3
    assert holding(made["out"], SECRET) == holding(tmp_path / "logs", SECRET) == []
