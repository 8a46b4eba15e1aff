import json
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import httpx
import jsonschema
import pytest
from fastapi.testclient import TestClient

import offrl
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import FeedbackLog
from offrl.evaluation.online.pilot import compare_groups, pilot_table
from offrl.serving.app import create_app
from offrl.serving.batcher import IDLE_SECONDS, Batcher
from offrl.serving.server import ServerConfig, serve
from offrl.serving.service import SuggestionService
from offrl.serving.trial import Trial
from tests.suggest.test_suggestions import BROKEN, CHATS, plain
from tests.support import toy
from tests.support.server import metric, served

TOKEN = "a-long-enough-token"


@pytest.fixture(scope="module")
def server(support_run, toy_run, tmp_path_factory):
    log = tmp_path_factory.mktemp("served") / "feedback.jsonl"
    with served(support_run / "models/tf", "--compare", toy_run / "models/dt", "--log", log, "--cache-mb", 2) as client:
        client.log = log
        yield client


@pytest.fixture
def in_process(toy_run):
    with closing(Batcher({"tf": offrl.load(toy_run / "models/tf")}, 2)) as batcher:
        yield lambda log=None, pilot=0, token=None: TestClient(
            create_app(SuggestionService(batcher, log, Trial(pilot), token)), "http://localhost"
        )


def test_32_clients_get_the_answers_of_one_and_share_passes(server, support_run):
    model = offrl.load(support_run / "models/tf")
    asks = [
        {"messages": plain(chat), "k": k, "typed": typed} for chat in CHATS for k, typed in ((1, ""), (3, ""), (3, "I"))
    ]
    expected = [model.suggest(**ask) for ask in asks]

    def client(number):
        order = random.Random(number).sample(range(len(asks)), 10)
        # Names clash on purpose: a cache entry that is wrongly shared would change a reply.
        found = [server.post("/suggest", json=asks[n] | {"conversation": str(number % 5)}).json() for n in order]
        return [(answer["suggestions"], expected[n]) for answer, n in zip(found, order, strict=True)]

    with ThreadPoolExecutor(32) as pool:
        pairs = [pair for found in pool.map(client, range(32)) for pair in found]
    for found, wanted in pairs:  # a confidence may round the other way
        assert found == [each | {"confidence": pytest.approx(each["confidence"], abs=0.011)} for each in wanted]
    assert metric(server, "offrl_batched_requests_total") > 2 * metric(server, "offrl_passes_total")
    assert metric(server, 'offrl_requests_total{route="/suggest",status="200"}') >= 320
    assert 0 < metric(server, "offrl_cache_bytes") <= 4 << 20
    assert not server.log.read_text()


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("suggest", b"{oops", 422, "JSON"),
        ("suggest", b"[" * 100_000, 400, "body"),
        ("suggest", b"\xff\xfe{", 400, "body"),
        ("suggest", {"k": 1}, 422, "messages: Field required"),
        ("suggest", {"messages": [], "k": 0}, 422, "k: "),
        ("suggest", {"messages": [], "k": True}, 422, "k: "),
        ("suggest", {"messages": [{"role": "wizard", "content": "hi"}]}, 422, "wizard"),
        ("suggest", {"messages": [{"role": "user", "content": "\ud800"}]}, 422, "surrogate"),
        ("suggest", {"messages": [], "model": "other"}, 422, "choose from tf, dt"),
        ("suggest", {"messages": [], "typed": "z " * 400}, 422, "too long"),
        ("suggest", {"messages": [{"role": "user", "content": "z" * 300_000}]}, 413, "256 KB"),
        ("suggest", iter([b" " * 100_000] * 3), 413, "256 KB"),
        ("feedback", {"conversation": "c", "messages": [], "shown": ["a"], "used": 1}, 422, "index"),
        ("feedback", b'{"conversation": "c", "messages": [], "seconds": NaN}', 422, "seconds"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_with_its_cause(server, route, body, status, message):
    content = json.dumps(body) if isinstance(body, dict) else body
    answer = server.post(route, content=content, headers={"Content-Type": "application/json"})
    assert (answer.status_code, message in answer.json()["detail"]) == (status, True), answer.text
    assert len(answer.text) < 300
    assert server.get("/health").json() == {"status": "ok", "models": ["tf", "dt"], "stores": True}


def test_another_site_cannot_use_a_browser_to_reach_a_server_without_a_token(server):
    body = json.dumps({"conversation": "c", "messages": []})
    answer = server.post("/feedback", content=body, headers={"Content-Type": "text/plain"})
    assert (answer.status_code, "Content-Type" in answer.json()["detail"]) == (422, True)
    assert server.get("/", headers={"Host": "rebound.example"}).status_code == 403
    assert {"/suggest", "/feedback", "/health", "/metrics"} <= set(server.get("/openapi.json").json()["paths"])


def test_a_token_is_needed_to_leave_loopback_and_is_then_checked(in_process, monkeypatch):
    monkeypatch.delenv("OFFRL_TOKEN", raising=False)
    with pytest.raises(UserError, match="set OFFRL_TOKEN"):
        serve(ServerConfig(["unused"]), "0.0.0.0", 0)
    client = in_process(token=TOKEN)
    given = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Bearer {TOKEN}"}]
    assert [client.post("/suggest", json={"messages": []}, headers=each).status_code for each in given] == [
        401,
        401,
        200,
    ]
    assert [client.get(route).status_code for route in ("/metrics", "/health")] == [401, 200]
    assert client.post("/feedback", json={"conversation": "c", "messages": []}, headers=given[2]).json() == {
        "stored": False
    }


def test_a_full_server_says_so_rather_than_queueing(in_process, monkeypatch):
    from offrl.models.decoding.branches import Stepper

    client, step, go = in_process(), Stepper.step, threading.Event()
    monkeypatch.setattr(Stepper, "step", lambda engine: go.wait() and step(engine))
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(client.post, "/suggest", json={"messages": []}) for _ in range(6)]
        while sum(answer.done() for answer in answers) < 4:
            go.wait(0.01)
        go.set()
    assert sorted(answer.result().status_code for answer in answers) == [200, 200, 429, 429, 429, 429]
    assert client.post("/suggest", json={"messages": []}).status_code == 200


def test_clicks_are_kept_through_a_kill_and_teach_the_next_model(toy_job, toy_run, tmp_path):
    log, acknowledged, names = tmp_path / "logs/clicks.jsonl", [], count()

    def agent(client):
        """It uses the good reply, which the model does not put first."""
        for number in names:
            messages = [
                {"role": "system", "content": str(number)},
                {"role": "user", "content": toy.QUESTIONS[number % 3]},
            ]
            turn = {"conversation": f"c{number}", "messages": messages}
            try:
                shown = [each["text"] for each in client.post("/suggest", json=turn).json()["suggestions"]]
                assert shown[0] == toy.USUAL
                client.post(
                    "/feedback", json=turn | {"shown": shown, "used": shown.index(toy.GOOD), "sent": toy.GOOD}
                ).raise_for_status()
            except httpx.TransportError:
                return
            acknowledged.append(turn["conversation"])
            if len(acknowledged) >= 60:
                client.process.kill()

    with served(toy_run / "models/tf", "--log", log) as client, ThreadPoolExecutor(8) as pool:
        list(pool.map(agent, [client] * 8))
    with log.open("a") as stream:
        stream.write('{"format": 1, "event": "torn')
    FeedbackLog(log)
    assert set(acknowledged) <= {json.loads(line)["conversation"] for line in log.read_text().splitlines()}
    job = toy_job(
        tmp_path / "run", model=str(toy_run / "models/tf"), methods={"dt": {"lr": 3e-3}}, candidates={"count": 0}
    )
    job["base"] |= {"lr": 0, "epochs": 1}  # so that only the clicks can change its mind
    offrl.run(job, [f"data.path={log}", "data.dev_share=0.3", "data.test_share=0.3", "evaluate.top_k=1"])
    assert [toy.first_reply(tmp_path / "run/models" / label) for label in ("tf", "dt")] == [toy.USUAL, toy.GOOD]


def test_a_pilot_withholds_whole_conversations_and_its_report_finds_the_effect(in_process, tmp_path):
    draw, withheld = random.Random(0), 0
    log = FeedbackLog(tmp_path / "log.jsonl")
    client = in_process(log, 0.3)
    assert client.post("/suggest", json={"messages": []}).status_code == 422
    for number in range(80):
        turn = {"conversation": str(number), "messages": [{"role": "user", "content": toy.QUESTIONS[0]}]}
        answer = client.post("/suggest", json=turn).json()
        assert client.post("/suggest", json=turn | {"messages": []}).json()["withheld"] == answer["withheld"]
        shown, withheld = [each["text"] for each in answer["suggestions"]], withheld + answer["withheld"]
        outcome = {"shown": shown, "used": 0 if shown else None, "sent": "hi", "satisfaction": draw.gauss(4, 1)}
        client.post(
            "/feedback", json=turn | outcome | {"seconds": draw.gauss(20 if shown else 30, 3)}
        ).raise_for_status()
    found = compare_groups(str(tmp_path / "log.jsonl"))
    assert found["conversations"] == {"suggested": 80 - withheld, "withheld": withheld}
    assert 14 < withheld < 34
    assert found["measures"]["seconds"]["low"] < -10 < found["measures"]["seconds"]["high"] < 0
    assert [row[-1] for row in pilot_table(found).rows[:2]] == ["clear", "no clear difference"]
    assert sum(each["messages"][-1]["content"] == "hi" for each in offrl.read(tmp_path / "log.jsonl")) == 80


def test_the_official_openai_client_gets_the_same_suggestions(server):
    from openai import OpenAI, UnprocessableEntityError

    client = OpenAI(base_url=f"{server.base_url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == ["tf", "dt"]
    expected = [each["text"] for each in server.post("/suggest", json={"messages": BROKEN}).json()["suggestions"]]
    asked = {"model": "tf", "messages": BROKEN, "n": 3, "temperature": 0.7}
    assert [choice.message.content for choice in client.chat.completions.create(**asked).choices] == expected
    with client.chat.completions.stream(**asked) as stream:
        assert [choice.message.content for choice in stream.get_final_completion().choices] == expected
    with pytest.raises(UnprocessableEntityError, match="choose from tf, dt"):
        client.chat.completions.create(**asked | {"model": "gpt"})


def test_the_openai_route_counts_tokens_and_honours_stops_and_limits(server):
    from openai import OpenAI

    client = OpenAI(base_url=f"{server.base_url}/v1", api_key="none", max_retries=0)

    def ask(**options):
        return client.chat.completions.create(model="tf", messages=BROKEN, **options)

    whole = ask()
    text = whole.choices[0].message.content
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens > 3
    assert list(ask(stream=True, stream_options={"include_usage": True}))[-1].usage == whole.usage
    for stop in (" ", ["never said", " "]):
        assert [(c.message.content, c.finish_reason) for c in ask(stop=stop).choices] == [(text.split()[0], "stop")]
    for name in ("max_tokens", "max_completion_tokens"):
        cut = ask(**{name: 1})
        assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (1, "length")
        assert text.startswith(cut.choices[0].message.content)


@pytest.mark.long
def test_idle_connections_and_a_stalled_upload_stop_neither_health_nor_shutdown(toy_run):
    with served(toy_run / "models/tf") as client, ExitStack() as stack:
        address = client.base_url.host, client.base_url.port
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(700)]
        idle[0].sendall(b"POST /suggest HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert client.get("/health").status_code == 200
        client.process.terminate()
        client.process.wait(60)


def test_refusals_are_as_the_schema_describes_them(in_process):
    client, token = in_process(token=TOKEN), {"Authorization": f"Bearer {TOKEN}"}
    schema = client.get("/openapi.json", headers=token).json()
    calls = '{"messages": [{"role": "assistant", "tool_calls": ' + "[" * 900 + "]" * 900 + "}]}"
    for route in ("/suggest", "/feedback", "/v1/chat/completions"):
        operation = schema["paths"][route]["post"]
        assert operation["security"] == [{"HTTPBearer": []}]
        for status, body, headers in [
            (401, "{}", {}),
            (422, "{}", token),
            (422, calls, token),
            (413, " " * 2**19, token),
        ]:
            answer = client.post(route, content=body, headers=headers | {"Content-Type": "application/json"})
            assert answer.status_code == status
            described = operation["responses"][str(status)]["content"]["application/json"]["schema"]
            jsonschema.validate(answer.json(), described | {"components": schema["components"]})


@pytest.mark.long
def test_memory_stays_flat_over_ten_thousand_requests(server):
    def ask(number):
        messages = [*BROKEN, {"role": "user", "content": f"It is {number} " * (number % 7 + 1)}]
        server.post("/suggest", json={"messages": messages, "conversation": str(number)}).raise_for_status()

    sizes = []
    with ThreadPoolExecutor(32) as pool:
        for start in range(0, 10_000, 2000):
            list(pool.map(ask, range(start, start + 2000)))
            time.sleep(2 * IDLE_SECONDS)  # under load, the size depends on how lately freed memory was given back
            sizes.append(metric(server, "process_resident_memory_bytes") / 2**20)
    print("resident MB after each 2,000 requests:", sizes)
    assert max(sizes) < 1.03 * sizes[0]


@pytest.mark.long
def test_generated_requests_get_only_the_answers_that_the_schema_describes(toy_run, tmp_path):
    """A chat can fit the schema and still be refused, so schemathesis may not expect every one to be accepted."""
    with served(toy_run / "models/tf", "--log", tmp_path / "log.jsonl", OFFRL_TOKEN=TOKEN) as client:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json"]
        command += ["--header", f"Authorization: Bearer {TOKEN}", "--checks", "all", "--seed", "0"]
        command += ["--exclude-checks", "positive_data_acceptance", "--max-examples", "25", "--no-color"]
        finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-2000:]


def test_a_device_that_is_not_there_is_refused(toy_run):
    assert offrl.load(toy_run / "models/tf", device="cpu").suggest([], 1)
    for device, message in [("cuda:99", "there is no cuda:99"), ("gpu", "device")]:
        with pytest.raises(UserError, match=message):
            offrl.load(toy_run / "models/tf", device=device)
