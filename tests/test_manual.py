"""The commands and job files that the docs show."""

import csv
import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from openai import OpenAI
from typer.testing import CliRunner

import offrl
from offrl.cli.app import app
from offrl.pipeline.job_file import load_job
from tests.support import toy
from tests.support.commands import said
from tests.support.server import served

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    found = (shlex.split(line.split(" > ")[0], comments=True) for line in text.splitlines() if "offrl" in line)
    return [words[words.index("offrl") + 1 :] for words in found if "offrl" in words[:2]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_jobs_load_and_links_lead_somewhere(page):
    known = typer.main.get_command(app).commands
    for name, *words in commands(page):
        given = known[name].make_context(name, words).params
        if given.get("job", "").startswith("jobs/"):
            load_job(ROOT / given["job"], given["overrides"] or ())
    for block in map(yaml.safe_load, blocks(page, "yaml")):
        load_job({"out": "run", "data": {"path": "chats"}} | block)
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    assert all((ROOT / name).exists() for name in re.findall(r"jobs/[\w-]+\.yaml", page.read_text()))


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
    small |= {"base": {"epochs": 3, "lr": 5e-3, "batch": 8}, "suggest": {"models": ["click"]}}
    shown = commands(PAGES[0]) + commands(ROOT / "docs/evaluation.md")
    ran = [words for words in shown if words[0] not in ("demo", "submit", "rehearse", "ratings", "compare")]
    assert {"init", "run", "serve", "replay", "sheets"} <= {words[0] for words in ran}
    for name, *words in (words for words in ran if not words[1].startswith("jobs/")):
        if name == "serve":
            with served(*words) as client:
                _work(client)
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
