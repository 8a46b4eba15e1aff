"""The report, its exported tables, sweeps and comparisons."""

import csv
import json

import pytest
from playwright.sync_api import expect

import offrl
from offrl.cli.commands.dry_run import describe_job
from offrl.evaluation.table import Estimate, Table
from tests.support.browser import browser_page
from tests.support.commands import said
from tests.support.runs import write_run

PROMPT_FORMAT = "</script></td><img src=x onerror=document.title=1> {{ 7*7 }}"


def run_with(path, clicks, **options):
    """Each label clicks on that many of 40 turns."""
    scores = {label: [0.9] * count + [0.1] * (40 - count) for label, count in clicks.items()}
    return write_run(path, {label: [f"{label} says"] * 40 for label in clicks}, scores, **options)


def test_the_page_filters_its_examples_and_keeps_their_text_as_text(tmp_path):
    replies = {"tf": ["ok", "ok", PROMPT_FORMAT, "ok"], "dt": ["ok", "nine 9", "parcel", "ok"]}
    results = write_run(tmp_path, replies, {"tf": [0.9, 0.1, 0.1, 0.9], "dt": [0.9, 0.9, 0.9, 0.1]}, PROMPT_FORMAT)
    assert results["strict"]["dt"] == {"clicks": pytest.approx(2 / 3), "gain": 0}
    with browser_page() as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url.split(":")[0]))
        page.on("console", lambda message: errors.append(message.text))
        page.goto((tmp_path / "report.html").as_uri())
        shown = page.locator("#examples details:visible summary")
        expect(page.locator("h1")).to_have_text(results["verdict"]["text"])
        expect(shown).to_have_text(["gold 1", "gold 2", "gold 3"])
        page.get_by_label("Wrong for").select_option("tf")
        expect(shown).to_have_text(["gold 1", "gold 2"])
        page.get_by_label("Containing").fill("PARCEL")
        expect(page.locator("#examples .text:visible")).to_have_text(
            [f"{PROMPT_FORMAT} 2", "gold 2", PROMPT_FORMAT, "parcel"]
        )
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        assert (page.title(), errors, set(requests) - {"data"}) == ("offrl report", [], {"file"})
        page.set_viewport_size({"width": 340, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_runs_report_has_every_part_in_order(toy_run):
    page = (toy_run / "report.html").read_text()
    titles = [
        "<h1>",
        "Methods",
        "Tests of",
        "Showing more",
        "How scores",
        "Learning curves",
        "by words of",
        "Turns where methods disagree",
        "What was run",
    ]
    assert [page.index(title) for title in titles] == sorted(page.index(title) for title in titles)
    assert "http" not in page.replace("http-equiv", "").replace("base64,", "\0").split("\0")[0]
    assert "A person should check" in (toy_run / "models/dt/README.md").read_text()


def test_tables_export_with_their_text_inert():
    files = Table("t", "Title", ["", "R"], [["=a_b|c", Estimate(0.5, -0.25, 1, "+")], ["-0.1", ""]]).files()
    rows = [["", "R", "R, low", "R, high"], ["'=a_b|c", "0.5", "-0.25", "1"], ["-0.1", "", "", ""]]
    assert list(csv.reader(files["t.csv"].splitlines())) == rows
    assert r"| =a_b\|c | +0.500 [-0.250, +1.000] |" in files["t.md"]
    assert r"=a\_b" in files["t.tex"]


def test_compare_ranks_the_methods_of_several_runs(tmp_path):
    run_with(tmp_path / "a/run", {"tf": 10, "dt": 12}, bertscore="one way")
    run_with(tmp_path / "b/run", {"tf": 10, "dt": 30}, bertscore="another")
    arguments = ["compare", tmp_path / "a/run", tmp_path / "b/run", "--out", tmp_path / "both"]
    assert said(*arguments) == said(*arguments)
    results = json.loads((tmp_path / "both/results.json").read_text())
    assert results["verdict"]["winner"] == "b/run/dt"
    assert results["differences"]["b/run/dt"]["bertclick"]["mean"] == 0.5
    assert ("bertscore" in results["methods"]["a/run/tf"], list(results["missing"])) == (False, ["bertscore"])
    assert (tmp_path / "both/tables/methods.tex").is_file()
    with pytest.raises(offrl.UserError, match="would overwrite"):
        said(*arguments[:-1], tmp_path / "a/run")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"question": "other"}, "on different examples"),
        ({"encoder": "b"}, "by different encoders"),
        ({"threshold": 0.5}, "thresholds"),
    ],
)
def test_compare_refuses_runs_that_were_scored_differently(tmp_path, changes, message):
    run_with(tmp_path / "a", {"tf": 10})
    run_with(tmp_path / "b", {"tf": 10}, **changes)
    with pytest.raises(offrl.UserError, match=message):
        said("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "both")
    assert not (tmp_path / "both").exists()


def test_a_sweep_trains_only_what_changes(toy_job, toy_run, tmp_path):
    methods = {"tf_top": {"lr": 2e-3, "threshold": 0.6}, "dt": {"lr": 3e-3, "epochs": 4}}
    job = toy_job(tmp_path / "run", reuse=[str(toy_run)], methods=methods)
    swept = ["sweep.methods.tf_top.threshold=[0.6, 2]"]
    assert describe_job(job, swept).count("run   train") == 2
    found = offrl.run(job, swept)["sweep"]
    rewards = [{label: each["value"]["mean"] for label, each in point["methods"].items()} for point in found["points"]]
    assert rewards == [{"tf_top": 1}, {"tf_top": 0.5}]  # above every score, it trains on gold replies alone
    made = [path.name.split("-")[0] for path in tmp_path.glob("run/sweep/*/stages/*")]
    assert (made.count("tf"), made.count("dt"), made.count("tf_top")) == (0, 0, 2)
    assert "run  " not in describe_job(job, swept)
    assert "<h2>Sweep" in (tmp_path / "run/report.html").read_text()
    assert "beats" in said("compare", *(point["out"] for point in found["points"][::-1]), "--out", tmp_path / "both")


@pytest.mark.parametrize(
    ("swept", "message"),
    [
        ("sweep.base.epoch=[1]", "sweep, with base.epoch=1: base: unknown key `epoch`"),
        ("sweep.base.epochs=[1, 0]", "with base.epochs=0"),
        ("sweep.out=[a]", "cannot be swept"),
        ("sweep.seed=[]", "at least 1"),
        (f"sweep.seed={list(range(300))}", "the limit is 256"),
    ],
)
def test_a_bad_sweep_fails_before_any_work(toy_job, tmp_path, swept, message):
    with pytest.raises(offrl.UserError, match=message):
        offrl.run(toy_job(tmp_path / "run"), [swept])
    assert not (tmp_path / "run").exists()


def test_the_report_explains_its_labels_and_says_where_a_method_is_clearly_worse(tmp_path):
    replies = {"tf": ["a"] * 40, "dt": ["b"] * 40}
    results = write_run(tmp_path, replies, {"tf": [0.59] * 40, "dt": [0.61, 0.1] * 20})
    assert results["warnings"] == ["dt is clearly worse than tf on BERTScore (-0.235)."]
    page = (tmp_path / "report.html").read_text()
    assert page.index("<b>dt</b>: a Decision Transformer") < page.index("<table")
    write_run(tmp_path, {"tf": replies["tf"]}, {"tf": [0.59] * 40})
    assert "Difference" not in (tmp_path / "report.html").read_text()


def test_every_turn_can_be_searched_after_back_and_numbers_reached_on_a_phone(tmp_path):
    label = "a-method-with-a-label-that-is-far-wider-than-a-phone"
    replies = {"tf": ["ok"] * 700, label: [f"reply {number}." for number in range(700)]}
    write_run(tmp_path, replies, {"tf": [0.1] * 700, label: [0.9] * 700})
    with browser_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator("#count")).to_have_text("700")
        page.get_by_label("Containing").fill("reply 601. ")
        shown = page.locator("#examples summary")
        expect(shown).to_have_text(["gold 601"])
        page.goto((tmp_path / "results.json").as_uri())
        page.go_back()
        expect(shown).to_have_text(["gold 601"])
        page.set_viewport_size({"width": 340, "height": 700})
        cell = page.locator(".wide tr").nth(1).locator("td").last
        cell.scroll_into_view_if_needed()
        on_top = """cell => {
            const {x, y, width} = cell.getBoundingClientRect();
            return document.elementFromPoint(x + width / 2, y + 5) === cell;
        }"""
        assert cell.evaluate(on_top)
