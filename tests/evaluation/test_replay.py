import itertools
import json
import random
from contextlib import closing

import numpy as np
import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import offrl
from offrl.cli.app import app
from offrl.core.config.data import Data
from offrl.core.storage.feedback_store import open_feedback
from offrl.data.splits import Splitter
from offrl.data.text.cleaning import Cleaning
from offrl.evaluation.online.off_policy import ClickEstimator, Draw, doubly_robust, effective_sample_size
from offrl.evaluation.online.pilot import compare_groups
from offrl.evaluation.online.replay import compare_lists, read_draws, replay
from offrl.serving.app import create_app
from offrl.serving.batcher import Batcher
from offrl.serving.service import SuggestionService
from offrl.serving.trial import Trial
from offrl.suggest.exploring import draw_list, prefix_probabilities, rank_weights
from tests.support import toy
from tests.support.commands import said

WEIGHTS = [4, 3, 2, 1]
APPEALS = [0.2, 0.4, 0.1, 0.0]


def test_the_estimators_by_hand():
    """The log is (A, 1), (B, 1), (B, 0), (C, 0). A policy that draws is a mixture of those that do not."""
    logger, target, predicted = np.array([0.5, 0.25, 0.25]), np.array([0.25, 0.5, 0.25]), np.array([0.2, 0.6, 0.4])
    shown, clicks = np.array([0, 1, 1, 2]), np.array([1, 1, 0, 0])
    always = [doubly_robust(predicted[a], (shown == a) / logger[a], clicks).mean() for a in range(3)]
    assert target @ always == pytest.approx(0.35)
    assert effective_sample_size((target / logger)[shown]) == pytest.approx(3.27, abs=0.005)
    assert prefix_probabilities(WEIGHTS, [1, 0, 2]) == pytest.approx([3 / 10, 6 / 35, 4 / 35])


def test_lists_are_drawn_with_their_stated_probabilities():
    generator = np.random.default_rng(0)
    drawn = [draw_list(WEIGHTS, 3, generator) for _ in range(20_000)]
    assert drawn.count([1, 0, 2]) / len(drawn) == pytest.approx(4 / 35, abs=0.006)
    assert rank_weights(3, 0.5) == pytest.approx([1, 1 / 4, 1 / 9])


def test_the_estimate_of_a_list_is_its_true_click_rate_in_expectation():
    """Every list and outcome once, weighted by its chance, with a click model that is fitted to nonsense."""
    draws, chances = [], []
    for listed in itertools.permutations(range(4), 3):
        unclicked = prefix_probabilities(WEIGHTS, listed)[-1]
        for used in (0, 1, 2, None):
            chances.append(unclicked * (1 if used is None else APPEALS[listed[used]]))
            unclicked -= chances[-1]
            draws.append(Draw("one", "ABCD", [0.3] * 4, WEIGHTS, listed, used, 3))
    found = ClickEstimator(draws).of([["B", "a!", "C"]] * len(draws))
    assert found.click_rates @ chances == pytest.approx(0.568)


def simulated_log(seed, turns=1500, weights=WEIGHTS):
    generator = np.random.default_rng(seed)
    draws = []
    for turn in range(turns):
        listed = draw_list(weights, 1, generator) if weights else [0]
        used = 0 if generator.random() < APPEALS[listed[0]] else None
        draws.append(Draw(str(turn // 5), "ABCD", [0.3, 0.2, 0.1, 0.1], weights, listed, used, 1))
    return draws


@pytest.mark.parametrize(
    ("shown", "log", "verdict", "reason"),
    [
        ("B", {}, "better", "better"),
        ("C", {}, "worse", "worse"),
        ("A", {}, "unclear", "not clearly"),
        ("Z", {}, None, "cannot speak for 100%"),
        ("B", {"weights": None}, None, "no --explore"),
        ("B", {"turns": 60}, None, "12 conversation"),
    ],
)
def test_a_verdict_is_given_only_when_the_log_can_tell(shown, log, verdict, reason):
    draws = simulated_log(0, **log)
    found = compare_lists(draws, [[shown]] * len(draws), 1000)
    assert found["verdict"] == verdict and reason in found["text"]


@pytest.fixture(scope="module")
def batcher(toy_run):
    models = {label: offrl.load(toy_run / "models" / label, approved=list(toy.REPLIES)) for label in ("tf", "dt")}
    with closing(Batcher(models, 8)) as found:
        yield found


def work(client, conversations, k=1):
    """An agent who takes the helpful reply when it is shown."""
    for number in range(conversations):
        turn = {"conversation": f"c{number}", "messages": [{"role": "user", "content": toy.QUESTIONS[number % 3]}]}
        shown = [each["text"] for each in client.post("/suggest", json=turn | {"k": k}).json()["suggestions"]]
        used = shown.index(toy.GOOD) if toy.GOOD in shown and random.Random(number).random() < 0.8 else None
        outcome = {"shown": shown, "used": used, "sent": toy.GOOD, "id": "1"}
        client.post("/feedback", json=turn | outcome).raise_for_status()


def client_of(batcher, log, **trial):
    return TestClient(
        create_app(SuggestionService(batcher, open_feedback(str(log)), Trial(**trial))), "http://localhost"
    )


def test_an_exploring_servers_log_gates_a_release(batcher, toy_run, toy_job, tmp_path):
    store = f"{tmp_path}/clicks/"
    client = client_of(batcher, store, temperature=1.0)
    work(client, 260)
    assert "offrl_drawn_lists_total 260" in client.get("/metrics").text
    (tmp_path / "approved.txt").write_text("\n".join(toy.REPLIES))

    def replayed(label, *more):
        words = ["replay", store, str(toy_run / "models" / label), "--approved", str(tmp_path / "approved.txt"), *more]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    better = replayed("dt", "--json")
    found = json.loads(better.stdout)
    assert (better.exit_code, found["verdict"], found["unsupported_share"]) == (0, "better", 0)
    # Four standard errors: the draws follow the model's fingerprint, so its interval would miss one time in twenty.
    assert found["model"]["mean"] == pytest.approx(0.8, abs=0.2)
    assert found["live_fingerprint"] == batcher.models["tf"].fingerprint != found["fingerprint"]
    late = replayed("dt", "--since", "2999-01-01")
    assert late.exit_code == 4 and "260 before --since" in late.stdout

    job = toy_job(tmp_path / "run", data={"path": store}, model=str(toy_run / "models/tf"), candidates={"count": 0})
    results = offrl.run(job, ["base={epochs: 2, lr: 0.005, batch: 22}", f"evaluate.replay={store}", "evaluate.top_k=1"])
    assert toy.first_reply(tmp_path / "run/models/tf") == toy.GOOD
    (retrained,) = results["replay"].values()
    assert retrained["turns"] == results["setup"]["data"]["test"]["dialogues"]
    again = CliRunner().invoke(app, ["replay", store, str(tmp_path / "run/models/tf")])
    assert f"{260 - retrained['turns']} turn(s) that the model learnt from" in again.stdout

    said("forget", "c7", "--from", store)
    assert {draw.conversation for draw in read_draws(store).draws} == {f"c{n}" for n in range(260)} - {"c7"}


def test_an_exploring_server_gives_a_nameless_conversation_its_best_list_and_says_so(batcher, tmp_path):
    asked = {"messages": [{"role": "user", "content": "item broken"}]}
    best = client_of(batcher, tmp_path / "plain.jsonl").post("/suggest", json=asked).json()["suggestions"]
    client = client_of(batcher, tmp_path / "log.jsonl", temperature=10.0)
    answer = client.post("/suggest", json=asked).json()
    assert (answer["suggestions"], "cannot be replayed" in answer["warnings"][0]) == (best, True)
    assert client.post("/v1/chat/completions", json=asked).json()["choices"][0]["message"]["content"] == best[0]["text"]
    assert "offrl_drawn_lists_total 0" in client.get("/metrics").text


def test_a_turn_records_every_list_with_its_pool_and_probabilities_and_old_lines_still_read(batcher, tmp_path):
    log = tmp_path / "log.jsonl"
    old = {"format": 1, "event": "a", "time": "2026-01-01", "conversation": "c", "model": "tf", "group": None}
    old |= {"context": [], "sent_reply": "hi", "suggestion": "hi", "rank": 0, "used": True, "edited": False}
    log.write_text(json.dumps(old) + "\n")
    client = client_of(batcher, log, temperature=0.5)
    turn = {"conversation": "c", "messages": [{"role": "user", "content": "item broken"}], "fields": {"plan": "gold"}}
    answers = [client.post("/suggest", json=turn | {"k": 2, "typed": typed}).json() for typed in ("", "", "go")]
    assert answers[0] == answers[1]
    shown = [each["text"] for each in answers[0]["suggestions"]]
    client.post("/feedback", json=turn | {"shown": [*shown, "from a later list"], "used": 2, "sent": "go away"})
    first, typed = json.loads(log.read_text().splitlines()[1])["lists"]
    assert [first["pool"][index]["text"] for index in first["shown"]] == shown
    assert first["probabilities"] == prefix_probabilities([1, 1 / 4, 1 / 9], first["shown"])
    assert (typed["typed"], typed["probabilities"]) == ("____", [1.0])
    logged = read_draws(str(log))
    assert [draw.used for draw in logged.draws] == [None] and logged.left_out.total() == 1
    assert [each.get("fields") for each in offrl.read(log)] == [None, {"plan": "gold"}]


def test_a_split_keeps_each_conversation_with_one_model_and_the_pilot_compares_them(batcher, tmp_path):
    client = client_of(batcher, tmp_path / "log.jsonl", split=0.5)
    work(client, 60)
    asked = [{"conversation": "c1", "messages": [], "model": name} for name in ("tf", "dt")]
    assert len({client.post("/suggest", json=each).json()["model"] for each in asked}) == 1
    found = compare_groups(str(tmp_path / "log.jsonl"))
    assert min(found["conversations"].values()) > 20
    assert found["measures"]["clicks"]["model tf"] == 0 < found["measures"]["clicks"]["low"]
    with pytest.raises(offrl.UserError, match="two models at once"):
        read_draws(str(tmp_path / "log.jsonl"))
    chosen = read_draws(str(tmp_path / "log.jsonl"), live=batcher.models["dt"].fingerprint)
    assert len(chosen.draws) == found["conversations"]["model dt"]


def test_a_few_new_replies_give_no_verdict_either_way():
    draws = simulated_log(0, 3000, None)
    found = compare_lists(draws, [["Z" if turn % 14 == 0 else "A"] for turn in range(len(draws))], 1000)
    assert found["verdict"] in (None, "unclear")


def test_the_live_model_equals_itself_and_a_half_typed_card_is_not_logged(support_run, tmp_path):
    model = offrl.load(support_run / "models/tf")
    model.cleaning = Cleaning(mask=["card"])
    with closing(Batcher({"tf": model}, 8)) as batcher:
        client = client_of(batcher, tmp_path / "log.jsonl", temperature=0.5)
        work(client, 3, k=3)
        turn = {"conversation": "card", "messages": []}
        client.post("/suggest", json=turn | {"typed": "4111 1111 1111 111"})
        client.post("/feedback", json=turn | {"sent": "4111 1111 1111 1111"})
    assert "4111 1" not in (tmp_path / "log.jsonl").read_text()
    found = replay(read_draws(str(tmp_path / "log.jsonl")), model)
    assert (found["turns"], found["unsupported_share"], found["difference"]["high"]) == (3, 0, 0)


def test_a_log_is_split_by_date_whatever_its_greetings(tmp_path):
    rows = []
    for day in range(1, 10):
        turn = {"format": 1, "event": str(day), "time": f"2026-03-0{day}", "conversation": str(day), "context": []}
        rows.append(turn | {"sent_reply": "Hello", "suggestion": "Hello", "used": True})
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    splitter = Splitter(Data(path=str(tmp_path / "log.jsonl"), days={"dev": 2, "test": 1}), Cleaning())
    assert [split for split, _ in splitter] == ["train"] * 5 + ["dev"] * 2 + ["test"] * 2
