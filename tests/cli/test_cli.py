import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import offrl
from offrl.cli.app import app
from tests.support import toy
from tests.support.commands import lines

WATCHED = """
import sys
from offrl.cli.app import main
try:
    main()
finally:
    print("LOADED", *sorted({"torch", "ray", "transformers"} & set(sys.modules)))
"""


def command(*arguments, cwd=None):
    """In a process of its own. Returns the status, standard error, and the heavy libraries that it loaded."""
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )
    return done.returncode, done.stderr, done.stdout.rsplit("LOADED", 1)[1].split()


def test_help_loads_nothing_heavy():
    assert command("--help") == (0, "", [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "job.yaml", "bse.epochs=1"], "Did you mean `base`?"),
        (["run", "none.yaml"], "Cannot read the job file none.yaml"),
        (["run", "job.yaml", "data.path=none"], "none does not exist"),
        (["run", "job.yaml", "data.path=broken.jsonl"], "broken.jsonl, line 2"),
        (["run", "job.yaml", "data.path=silent.jsonl"], "no agent turn"),
        (["run", "job.yaml", "compute.gpus=99"], "asks for 99 GPU"),
        (["run", "job.yaml", "model=./none"], "model: ./none is neither a folder"),
        (["run", "job.yaml", "out=."], "would overwrite its job.yaml"),
        (["score", "silent.jsonl"], 'line 1: expected an object with "candidate"'),
        (["suggest", "toy", "silent.jsonl"], "not an offrl model: it has no offrl.json"),
        (["suggest", "tftop", "silent.jsonl"], "there is no such folder"),
        (["run", "silent.jsonl"], "`offrl init silent.jsonl` writes a job"),
    ],
)
def test_bad_input_is_one_message_before_ray_or_a_model_loads(tmp_path, arguments, message):
    toy.write_corpus(tmp_path / "toy")
    silent = '{"messages": [{"role": "user", "content": "hi"}]}\n'
    (tmp_path / "silent.jsonl").write_text(silent)
    (tmp_path / "broken.jsonl").write_text(silent + "{oops\n")
    (tmp_path / "job.yaml").write_text("out: run\ndata: {path: toy}")
    status, error, loaded = command(*arguments, cwd=tmp_path)
    assert (status, len(error.splitlines())) == (2, 1)
    assert message in error
    assert set(loaded) <= {"torch"}
    assert not (tmp_path / "run").exists()


def test_a_run_with_nothing_left_to_do_starts_no_ray(toy_copy):
    status, _, loaded = command("run", toy_copy / "job.yaml", f"out={toy_copy}", "compute.runner=ray")
    assert (status, "ray" in loaded) == (0, False)


def test_run_prints_the_table_and_dry_run_the_plan(toy_copy):
    arguments = ["run", str(toy_copy / "job.yaml"), f"out={toy_copy}"]
    assert "tf_top     1.000 [1.000, 1.000]  +0.500" in CliRunner().invoke(app, arguments).stdout
    plan = CliRunner().invoke(app, [*arguments, "methods.ilql={}", "--dry-run"]).stdout
    assert "reuse train dt\n" in plan
    assert "run   train ilql\n" in plan


def test_convert_evaluate_and_suggest_agree_with_the_run_and_the_python_interface(toy_run):
    job = yaml.safe_load((toy_run / "job.yaml").read_text())
    data = job["data"]["path"] + "/test.jsonl"
    dialogues, model = list(offrl.read(data)), toy_run / "models/dt"
    assert lines("convert", data) == [each | {"split": "test"} for each in dialogues]
    (entry,), expected = (
        lines("evaluate", model, data, "--top-k", 4, "--perplexity", job["evaluate"]["perplexity"]),
        json.loads((toy_run / "results.json").read_text()),
    )
    for metric in ("bertclick", "bertscore", "bertscore@4", "meteor", "strict_click", "perplexity"):
        assert entry[metric]["mean"] == pytest.approx(expected["methods"]["dt"][metric]["mean"], rel=1e-5, abs=1e-5)
    suggested, suggester = lines("suggest", model, data, "-k", 3), offrl.load(model)
    assert suggested == [{"suggestions": suggester.suggest(dialogue["messages"], k=3)} for dialogue in dialogues]
    assert all(len({each["text"] for each in line["suggestions"]}) == 3 for line in suggested)


def test_score_keeps_rows_and_their_order(tiny_encoder, tmp_path):
    rows = [{"n": n, "candidate": text, "reference": "hello"} for n, text in enumerate(["hello", "", "hello you"])]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["--encoder", tiny_encoder, "--layer", 2, "--baseline", 0.5, "--threshold", 0.99]
    scored = lines("score", tmp_path / "pairs.jsonl", *options)
    assert scored[:2] == [
        rows[0] | {"bertscore": 1, "click": 1, "strict_click": 1},
        rows[1] | {"bertscore": -1, "click": 0, "strict_click": 0},
    ]
    assert -1 < scored[2]["bertscore"] < 1


def test_the_public_surface_is_what_the_manual_lists():
    assert offrl.__all__ == ["UserError", "load", "read", "run", "score"]
    manual = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text()
    names = {each.name or each.callback.__name__ for each in app.registered_commands}
    assert names == set(re.findall(r"^\| `offrl ([\w-]+)", manual, re.MULTILINE))
