"""The manual: its commands, job files, links and generated pages."""

import csv
import json
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
import yaml
from openai import OpenAI
from typer.testing import CliRunner

import offrl
from offrl.cli.app import app
from offrl.pipeline.job_file import load_job
from offrl.training.methods.registry import METHODS
from tests.support import toy
from tests.support.commands import lines, said
from tests.support.server import served

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
TUTORIAL = DOCS / "getting-started.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shell_commands(page):
    """Each command's text. It goes on after a backslash, and on an indented line."""
    text = re.sub(r"\\?\n +", " ", "".join(blocks(page, "sh")))
    return text.splitlines()


def commands(page):
    """The words after `offrl` in each command that has them."""
    found = (shlex.split(line.split(" > ")[0], comments=True) for line in shell_commands(page))
    return [words[1:] for words in found if words[:1] == ["offrl"]]


def links(page):
    return re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_parse_jobs_load_and_links_lead_somewhere(page):
    known = typer.main.get_command(app).commands
    for name, *words in commands(page):
        given = known[name].make_context(name, words).params
        if job := given.get("job"):
            source = ROOT / job if job.startswith("jobs/") else {"out": "run", "data": {"path": "chats"}}
            load_job(source, given["overrides"] or ())
    for block in map(yaml.safe_load, blocks(page, "yaml")):
        load_job({"out": "run", "data": {"path": "chats"}} | block)
    for target, anchor in links(page):
        linked = page.parent / target if target else page
        assert linked.exists()
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    assert all((ROOT / name).exists() for name in re.findall(r"jobs/[a-z0-9/-]+\.yaml", page.read_text()))


def test_every_page_is_linked_and_every_method_has_one():
    linked = {(page.parent / target).resolve() for page in PAGES for target, _ in links(page) if target}
    assert linked >= {page.resolve() for page in PAGES[1:]}
    assert {page.stem for page in DOCS.glob("methods/*.md")} == {"README", *METHODS}


def test_the_generated_pages_are_current_and_give_every_key_a_meaning():
    for path, text in runpy.run_path(str(DOCS / "reference/generate.py"))["pages"]().items():
        assert path.read_text() == text, "run `python docs/reference/generate.py`"


def test_a_reader_follows_each_path_through_at_most_six_files():
    sections = re.findall(r"^## Follow .*?(?=^## )", (DOCS / "internals.md").read_text(), re.MULTILINE | re.DOTALL)
    assert len(sections) == 3
    for section in sections:
        files = re.findall(r"`([\w/]+\.py)`", section)
        assert 0 < len(files) <= 6
        assert all((ROOT / "offrl" / name).exists() for name in files)


@pytest.fixture
def tiny_models(toy_job, tmp_path, monkeypatch):
    """Overrides that swap a job's models for tiny ones, in an empty current folder."""
    monkeypatch.chdir(tmp_path)
    job = toy_job("")
    changes = {"model": job["model"], "context": job["context"], "compute": job["compute"]}
    changes |= {f"reward.{key}": job["reward"][key] for key in ("encoder", "layer", "baseline")}
    changes |= {"evaluate.perplexity": None, "evaluate.resamples": 1000, "base.lr": 5e-3}
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()]


def test_the_tutorial_leads_from_the_demo_to_a_served_suggestion(tiny_models):
    shown = [json.loads(block)["suggestions"][0] for block in blocks(TUTORIAL, "json")]
    echo, curl = (line for line in shell_commands(TUTORIAL) if line.startswith(("echo", "curl")))
    demo, suggest, serve = commands(TUTORIAL)[:3]
    assert "Brackets hold 95% intervals." in said(*demo, *tiny_models, "data.limit={train: 40, dev: 4, test: 4}")
    subprocess.run(["bash", "-c", echo], check=True)
    (suggested,) = lines(*suggest)
    _, url, *options = shlex.split(curl)
    with served(*serve[1:]) as client:
        answer = client.post(url.removeprefix("localhost:8000"), json=json.loads(options[-1])).json()
    for found, expected in zip((suggested, answer), shown, strict=True):
        assert found["suggestions"][0].keys() == expected.keys()


def test_the_job_on_each_methods_page_runs(tiny_models, tmp_path, monkeypatch):
    """As one job, on a few chats. Those that need outcomes are only loaded, above."""
    Path("my_losses.py").write_text(blocks(DOCS / "methods/plugin.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    jobs = [yaml.safe_load(block) for page in DOCS.glob("methods/*.md") for block in blocks(page, "yaml")]
    methods = {label: keys for job in jobs if "name" in job["data"] for label, keys in job["methods"].items()}
    job = {"out": "run", "data": {"name": "synthetic", "limit": {"train": 12, "dev": 2, "test": 2}}, "methods": methods}
    results = offrl.run(job, [*tiny_models, "suggest.models=[]", "evaluate.top_k=1", "reward.threshold=0.3"])
    assert results["methods"].keys() >= methods.keys()


def _work(client):
    """An agent who gets suggestions through OpenAI's client, and takes the helpful one."""
    openai = OpenAI(base_url=f"{client.base_url}/v1", api_key="none")
    for number in range(60):
        turn = {"conversation": str(number), "messages": [{"role": "user", "content": f"item broken {number}"}]}
        answer = openai.chat.completions.create(model="click", messages=turn["messages"], n=3, user=str(number))
        shown = [choice.message.content for choice in answer.choices]
        client.post("/feedback", json=turn | {"shown": shown, "used": shown.index(toy.GOOD), "sent": toy.GOOD})


def test_the_manual_leads_from_a_csv_to_a_served_model_a_second_one_and_their_comparison(
    toy_job, tmp_path, monkeypatch
):
    """The commands run as they are written. Only the job's models are swapped for tiny ones."""
    monkeypatch.chdir(tmp_path)
    with Path("chats.csv").open("w", newline="") as stream:
        turns = [(n, *turn) for n in range(150) for turn in [("customer", f"item broken {n}"), ("agent", toy.GOOD)]]
        csv.writer(stream).writerows([("Ticket ID", "Speaker", "Message"), *turns])
    small = {key: toy_job("")[key] for key in ("model", "context", "reward", "evaluate", "compute")}
    small["reward"] |= {"kind": "bertclick"}
    small |= {"base": {"epochs": 3, "lr": 5e-3, "batch": 8}, "suggest": {"models": ["click"]}}
    ran = commands(TUTORIAL)[3:] + [commands(DOCS / "guides/retrain.md")[index] for index in (4, 1, 5)]
    ran += [words for words in commands(DOCS / "guides/compare.md") if words[0] == "sheets"]
    assert [words[0] for words in ran] == ["inspect", "init", "run", "serve", "retrain", "replay", "sheets"]
    for name, *words in ran:
        if name == "serve":
            with served(*words) as client:
                _work(client)
        elif name == "retrain":
            retrained = CliRunner().invoke(app, [name, *words], catch_exceptions=False)
            assert retrained.exit_code == 4 and "not clearly better or worse than the live model" in retrained.stdout
        elif name == "replay":
            replayed = CliRunner().invoke(app, [name, *words], catch_exceptions=False)
            assert replayed.exit_code == 4 and "What exploring cost" in replayed.stdout
        else:
            said(name, *words)
        if name == "init":
            Path("job.yaml").write_text(yaml.safe_dump(yaml.safe_load(Path("job.yaml").read_text()) | small))


def test_init_keeps_how_the_chats_are_read_and_overwrites_nothing(tmp_path):
    chats, job = tmp_path / "a: #SHARE.csv", tmp_path / "mine.yaml"
    chats.write_text("chat,name,text\n" + "".join(f"{n},Kim,hi {n}\n{n},007,hello\n" for n in range(9)))
    with pytest.raises(offrl.UserError, match=r"data\.agent"):
        said("init", chats, "--out", job, "data.columns.speaker=name")
    said("init", chats, "--out", job, "data.agent=007", "data.columns.speaker=name", "clean.mask=[email]")
    found = load_job(job)
    assert (found.data.path, found.data.agent, found.clean.mask) == (str(chats), ("007",), ("email",))
    assert job.read_text().count("\n#") > 5
    with pytest.raises(offrl.UserError, match="exists"):
        said("init", chats, "--out", job)


@pytest.mark.parametrize(
    ("reply", "has_gpu", "model"),
    [
        ("I am sorry that your parcel has not come yet.", False, "distilgpt2"),
        ("I am sorry that your parcel has not come yet.", True, "SmolLM2-135M"),
        ("Es tut mir leid, dass Ihr Paket noch nicht angekommen ist.", False, "Qwen3-0.6B-Base"),
    ],
)
def test_init_chooses_the_model_by_language_and_hardware(tmp_path, monkeypatch, reply, has_gpu, model):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    rows = "".join(f"{n};customer;{n}\n{n};agent;{reply}\n" for n in range(9))
    (tmp_path / "chats.csv").write_text(f"chat;speaker;text\n{rows}")
    said("init", tmp_path / "chats.csv", "--out", tmp_path / "job.yaml")
    assert load_job(tmp_path / "job.yaml").model.endswith(model)
