"""What a release offered still works, and what it stored still opens."""

import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml

import offrl
from offrl.cli.commands.dry_run import describe_job
from offrl.core.storage.migrations import migrated
from offrl.data.text.cleaning import Cleaning
from offrl.pipeline.job_file import load_job
from offrl.pipeline.job_schema import job_schema
from offrl.pipeline.retraining import next_job
from tests.pipeline.test_retraining import write_log
from tests.support import toy
from tests.support.commands import said
from tests.support.surface import surface

ROOT = Path(__file__).parents[1]


def test_the_public_surface_is_the_pinned_one():
    """A word may be added to tests/stored/surface.txt, and never taken from it."""
    assert surface() == (ROOT / "tests/stored/surface.txt").read_text().splitlines()


def test_the_shipped_schema_is_current_and_accepts_the_shipped_jobs():
    schema = json.loads((ROOT / "offrl/job.schema.json").read_text())
    assert schema == json.loads(json.dumps(job_schema())), "run `make schema`"
    validator = jsonschema.Draft202012Validator(schema)
    for path in [*ROOT.glob("jobs/**/*.yaml"), ROOT / "offrl/cli/demo.yaml"]:
        validator.validate(yaml.safe_load(path.read_text()))
    job = {"out": "a", "data": {"path": "b", "limit": 5}}
    assert validator.is_valid(job | {"methods": ["dt"], "base": "none", "reward": {"kind": "bertscore"}})
    assert not any(validator.is_valid(job | wrong) for wrong in [{"modle": "x"}, {"methods": {"dt": {"bin": 2}}}])


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/stored/*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_run_opens_whole(archive, tmp_path, monkeypatch):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    stored = json.loads(Path("run/results.json").read_text())
    asked = [{"role": "user", "content": toy.QUESTIONS[0]}]
    first = offrl.load("run/models/tf").suggest(asked)[0]
    assert (first["text"], 0 < first["confidence"] < 1) == (toy.USUAL, True)
    assert offrl.load("run/models/dt", ranker="run/models/selector").suggest(asked)
    assert len(list(offrl.read("dataset"))) == 88
    assert "run/dt" in said("compare", "run", "--out", "compared")
    planned = [line for line in describe_job("run/job.yaml").splitlines() if line.startswith("run ")]
    left = {line.split()[1] for line in planned if not re.search("'s suggestions|'s served lists|for validation", line)}
    assert left == {"measure", "index", "learn", "check"}  # the guard and the leak check, but no training
    following, _ = next_job("run/models/dt", write_log(tmp_path / "log.jsonl", 20), "next", 0.3)
    following = load_job(following)
    assert (set(following.clean.mask), following.methods["dt"].gold) == ({"email", "phone", "card"}, None)
    again = offrl.run("run/job.yaml")
    assert len(list(offrl.read("run"))) == 66 + 11
    for label, entry in stored["methods"].items():
        assert again["methods"][label]["bertscore"] == pytest.approx(entry["bertscore"])


def test_format_1_checkpoints_and_models_are_migrated_as_they_are_read():
    checkpoint = migrated("checkpoint.json", {"format": 1, "position": {"merit": 0.5}})
    assert checkpoint == {"format": 2, "position": {"validation_score": 0.5}}
    for method, guide, scorer in [
        ("dt", None, "log-probability"),
        ("ilql", {"eta": 1}, "critic"),
        ("click", None, "click-head"),
    ]:
        model = migrated("offrl.json", {"format": 1, "method": method, "guide": guide, "markup": {"window": 8}})
        assert (model["scorer"], model["prompt_format"]["window"]) == (scorer, 8)
        cleaning = Cleaning(**model["cleaning"])
        card = "4111 1111 1111 1111"
        assert (cleaning.text(card, "user"), cleaning.for_logs.text(card, "user")) == (card, "[card]")
