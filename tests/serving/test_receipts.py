"""What a help desk's page needs of the server: ids, passes, origins, tickets and reloads."""

import json
import random
import shutil
import signal
import threading
from contextlib import closing

import openai
import pytest
from fastapi.testclient import TestClient

import offrl
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import FeedbackLog
from offrl.data.text.edits import keeps_most_of, source_of
from offrl.evaluation.online.replay import read_draws
from offrl.evaluation.online.served_log import served_turns
from offrl.serving import retrieving
from offrl.serving.app import create_app
from offrl.serving.batcher import Batcher
from offrl.serving.pages import origin_of
from offrl.serving.service import SuggestionService
from offrl.serving.signing import Signer
from offrl.serving.trial import Trial
from tests.support import toy
from tests.support.server import served

TOKEN = "a-long-enough-token"
DESK = "https://desk.example"
CHAT = [{"role": "user", "content": toy.QUESTIONS[0]}]
RELEASED = threading.Event()


def slow_retriever(messages, count):
    if "slow" in messages[-1]["content"]:
        RELEASED.wait()
    return [{"id": "a", "title": "Parcels", "text": "They take a week."}]


@pytest.fixture(scope="module")
def batcher(toy_run):
    with closing(Batcher({"tf": offrl.load(toy_run / "models/tf")}, 8)) as batcher:
        yield batcher


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture
def start(batcher, log):
    """Each call is another replica, or the same one after a restart."""

    def client(token=TOKEN, bearer=None, **trial):
        app = create_app(SuggestionService(batcher, FeedbackLog(log), Trial(**trial), token), [DESK])
        return TestClient(app, "http://localhost", headers={"Authorization": f"Bearer {bearer or token}"})

    return client


def rows_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_an_id_and_what_was_sent_are_all_that_another_replica_needs(start, log):
    chat = [{"role": "user", "content": "I am jo@example.com"}, *CHAT]
    asked = {"messages": chat, "conversation": 48200, "agent": 7, "fields": {"plan": "gold"}}
    answer = start(temperature=0.5).post("/suggest", json=asked).json()
    shown = [each["text"] for each in answer["suggestions"]]
    for _ in range(2):
        assert start().post("/feedback", json={"id": answer["id"], "sent": shown[1]}).json() == {"stored": True}
    rows = rows_of(log)
    assert [(row["suggestion"], row["used"]) for row in rows] == [(text, text == shown[1]) for text in shown]
    assert (rows[0]["conversation"], rows[0]["agent"], rows[0]["fields"]["plan"]) == ("48200", "7", "gold")
    assert "jo@" not in log.read_text() + str(Signer(TOKEN).receipt(answer["id"]))
    assert [draw.used for draw in read_draws(str(log)).draws] == [1]
    for client, name in ((start("another-long-token"), answer["id"]), (start(), answer["id"][:-3])):
        refused = client.post("/feedback", json={"id": name, "sent": "hi"})
        assert (refused.status_code, "not one that /suggest gave" in refused.text) == (422, True)


def test_feedback_adds_its_fields_to_an_id_and_a_later_rating_is_no_turn(start, log):
    client = start()
    name = client.post("/suggest", json={"messages": CHAT}).json()["id"]
    for body in ({"sent": "hi", "agent": "sam", "fields": {"mail": "jo@example.com"}}, {"satisfaction": 4}):
        client.post("/feedback", json={"id": name, **body}).raise_for_status()
    (turn,) = served_turns(str(log))
    assert (turn.row["agent"], turn.row["fields"], turn.satisfaction) == ("sam", {"mail": "[email]"}, 4)
    assert len(list(offrl.read(log))) == 1


def test_the_id_of_the_longest_chat_fits_in_feedback_and_nameless_chats_stay_apart(start, log):
    client = start()
    noise = "".join(random.Random(0).choices([chr(code) for code in range(0x4E00, 0x9FFF)], k=80_000))
    body = json.dumps({"messages": [{"role": "user", "content": noise}]}, ensure_ascii=False)
    for _ in range(2):
        answer = client.post("/suggest", content=body, headers={"Content-Type": "application/json"}).json()
        client.post("/feedback", json={"id": answer["id"], "sent": "hi"}).raise_for_status()
    assert len({row["conversation"] for row in rows_of(log)}) == 2


def test_a_half_typed_card_is_not_logged_through_an_id(start, log):
    client, turn = start(), {"messages": CHAT, "conversation": "c"}
    first = client.post("/suggest", json=turn).json()
    typed = client.post("/suggest", json=turn | {"typed": "4111 1111 11", "follows": first["id"]}).json()
    client.post("/feedback", json={"id": typed["id"], "sent": "4111 1111 1111 1111"}).raise_for_status()
    assert "4111" not in log.read_text()
    assert [row["suggestion"] for row in rows_of(log)] == [each["text"] for each in first["suggestions"]]


@pytest.mark.parametrize(
    ("picked", "sent", "is_used"),
    [
        ("Sure!", "Yes. Sure!", True),
        ("Your order ____ is late.", "Your order 4471 is late, sorry.", True),
        ("Hello, how can I help you?", "I am sorry, but you can not return it.", False),
        ("请稍等一下", "请稍等", True),
        ("👍", "No.", False),
    ],
)
def test_a_pick_is_used_if_most_of_it_is_sent_in_order(picked, sent, is_used):
    assert keeps_most_of(picked, sent) == is_used


def test_a_word_in_common_is_no_pick():
    shown = ["Sure!", "Can I have your name?"]
    assert [source_of(sent, shown) for sent in ("I am not sure about that.", "Can I have your full name?")] == [None, 1]


def test_a_pass_speaks_for_its_agent_on_three_routes_until_it_expires(start, log):
    given = start().post("/passes", json={"agent": "sam"}).json()["pass"]
    page = start(bearer=given)
    answer = page.post("/suggest", json={"messages": CHAT, "agent": "alex"}).json()
    page.post("/feedback", json={"id": answer["id"], "sent": "hi"}).raise_for_status()
    assert rows_of(log)[0]["agent"] == "sam"
    others = [page.post("/passes", json={}), page.get("/metrics"), page.get("/v1/models")]
    for wrong in (Signer(TOKEN).new_pass("sam", -1), Signer(None).new_pass("sam", 1), answer["id"]):
        others.append(start(bearer=wrong).post("/suggest", json={"messages": CHAT}))
    assert [each.status_code for each in others] == [401] * 6


def test_only_named_origins_may_call_or_frame_the_server(start):
    client = start()
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    answers = [
        client.options("/suggest", headers=asking | {"Origin": each}) for each in (DESK, "https://other.example")
    ]
    assert [each.headers.get("access-control-allow-origin") for each in answers] == [DESK, None]
    assert client.get("/apps/chatwoot").headers["content-security-policy"].endswith(f"frame-ancestors 'self' {DESK}")
    assert origin_of("HTTPS://Desk.example:443/") == DESK
    for wrong in ("*", "desk.example", f"{DESK}/agent", "https://*.example", f"{DESK}; script-src *"):
        with pytest.raises(UserError, match="not one origin"):
            origin_of(wrong)


TICKETS = {
    "Zendesk's API": {
        "id": 31,
        "requester_id": 5,
        "subject": "Jo Bloggs",
        "comments": [
            {"author_id": 5, "public": True, "body": "parcel late"},
            {"author_id": 9, "public": False, "body": "a note"},
        ],
    },
    "Zendesk's apps": {
        "id": 31,
        "conversation": [
            {
                "author": {"id": author, "name": "Jo Bloggs", "role": role},
                "channel": {"name": channel},
                "message": {"content": text, "contentType": "text/html"},
                "timestamp": f"2026-01-05T10:0{author}:00Z",
            }
            for author, role, channel, text in [
                (5, "end-user", "email", '<div class="zd-comment">parcel late</div>'),
                (7, "system", "web", "Sam joined"),
                (9, "admin", "internal", "a note"),
            ]
        ],
    },
    "Chatwoot": {
        "id": 31,
        "inbox_id": 1,
        "meta": {"sender": {"id": 5, "name": "Jo Bloggs"}},
        "messages": [
            {"id": 1, "message_type": 0, "private": False, "content": "parcel late"},
            {"id": 2, "message_type": 1, "private": True, "content": "a note"},
        ],
    },
}


@pytest.mark.parametrize("ticket", TICKETS.values(), ids=TICKETS)
def test_a_ticket_is_its_public_messages_and_its_other_fields_are_not_logged(start, log, ticket):
    client = start()
    answer = client.post("/suggest", json={"ticket": ticket}).json()
    assert answer.keys() == {"id", "suggestions"}
    assert answer["suggestions"] == client.post("/suggest", json={"messages": CHAT}).json()["suggestions"]
    client.post("/feedback", json={"id": answer["id"], "sent": "hi"}).raise_for_status()
    assert (rows_of(log)[0]["conversation"], rows_of(log)[0]["context"]) == ("31", CHAT)
    assert "Bloggs" not in log.read_text()


def test_what_is_no_ticket_is_refused(start):
    for body in ({"ticket": {"id": 1}}, {"ticket": TICKETS["Chatwoot"], "messages": []}):
        refused = start().post("/suggest", json=body)
        assert (refused.status_code, "ticket" in refused.text) == (422, True)


def test_openais_client_can_stream_an_empty_answer_and_look_up_a_model(start):
    client = openai.OpenAI(base_url="http://localhost/v1", api_key=TOKEN, http_client=start(pilot=1.0))
    with client.chat.completions.stream(model="tf", messages=CHAT, user="c") as stream:
        assert not stream.get_final_completion().choices[0].message.content
    assert client.models.retrieve("tf").id == "tf"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_a_retriever_that_hangs_delays_only_its_own_request(toy_job, tmp_path, monkeypatch):
    name = f"{__name__}:slow_retriever"
    offrl.run(toy_job(tmp_path, grounding={"retriever": name}, base={"epochs": 1}), ["evaluate.perplexity=null"])
    monkeypatch.setattr(retrieving, "SECONDS", 1.0)
    with closing(Batcher({"tf": offrl.load(tmp_path / "models/tf", retriever=name)}, 8)) as batcher:
        client = TestClient(create_app(SuggestionService(batcher, None, Trial())), "http://localhost")
        try:
            late = client.post("/suggest", json={"messages": [{"role": "user", "content": "slow"}]}).json()
            other = client.post("/suggest", json={"messages": CHAT}).json()
        finally:
            RELEASED.set()
    assert (late["warnings"], late["suggestions"][0]["sources"]) == ([retrieving.LATE], [])
    assert (other.get("warnings"), other["suggestions"][0]["sources"]) == (None, ["a"])


def test_sighup_loads_the_model_and_its_lists_again_and_a_broken_one_changes_nothing(toy_run, tmp_path):
    live, block = shutil.copytree(toy_run / "models/tf", tmp_path / "live"), tmp_path / "block.txt"
    block.write_text("")
    with served(live, "--block", block) as client:

        def after_hangup(said):
            client.process.send_signal(signal.SIGHUP)
            assert said in client.process.stderr.readline()
            return [each["text"] for each in client.post("/suggest", json={"messages": CHAT}).json()["suggestions"]]

        assert after_hangup("loaded again")[0] == toy.USUAL
        shutil.rmtree(live)
        assert after_hangup("The old models stay")[0] == toy.USUAL
        shutil.copytree(toy_run / "models/tf_top", live)
        block.write_text(toy.USUAL)
        shown = after_hangup("loaded again")
        assert (shown[0], toy.USUAL in shown) == (toy.GOOD, False)
