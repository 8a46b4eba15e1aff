"""The script on another origin, and the two apps inside stand-ins for their hosts, in a real browser."""

import json
import random
import tarfile
import zipfile
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from offrl.serving.pages import ZENDESK_SDK
from offrl.serving.signing import Signer
from tests.support import toy
from tests.support.browser import browser_page, site
from tests.support.commands import said
from tests.support.server import served

TOKEN = "a-long-enough-token"
DESK = """<!doctype html><body>BOX<script src="SERVER/offrl.js"></script><script>
const box = document.querySelector("#box");
let chat = {conversation: 0, messages: []};
const assistant = offrl.attach({box, pass: "PASS", chat: () => chat});
function show(next) { chat = next; return assistant.refresh(); }
function send() { assistant.sent(); box.value = ""; box.textContent = ""; }
</script>"""
ZENDESK = """<!doctype html><iframe src="SERVER/apps/zendesk?origin=HOST&app_guid=app" height="400"></iframe><script>
const data = {"ticket.id": 31, "ticket.requester": {id: 5}, "currentUser.id": 9, "ticket.comment.useRichText": true,
              "ticket.conversation": []};
const inserted = [];
const tell = message => frames[0].postMessage(JSON.stringify(message), "*");
function add(id, role, name, content) {
  const timestamp = new Date(1767607200000 + 1000 * data["ticket.conversation"].length).toISOString();
  const message = {content: `<div class="zd-comment"><p>${content}</p></div>`, contentType: "text/html"};
  data["ticket.conversation"].push({author: {id, role}, channel: {name}, message, timestamp, attachments: []});
  tell({key: "zaf.ticket.conversation.changed", message: data["ticket.conversation"]});
}
add(5, "end-user", "email", "parcel late");
onmessage = async event => {
  const {key, id, request, params, message} = JSON.parse(event.data);
  if (key === "iframe.handshake") tell({key: "zaf.app.registered", message: {metadata: {}, context: {}}});
  if (key?.startsWith("request:")) tell({key: `zaf.${key}.done`, message: {responseArgs: [await proxy(message)]}});
  if (request === "get") tell({id, result: Object.fromEntries(params.map(path => [path, data[path]]))});
  if (request === "invoke") inserted.push(...params["ticket.editor.insert"] ?? []), tell({id, result: {}});
};
</script>"""
CHATWOOT = """<!doctype html><iframe src="SERVER/apps/chatwoot#pass=PASS" height="400"></iframe>
<textarea></textarea><script>
const conversation = {id: 32, inbox_id: 1, meta: {sender: {id: 5}}, messages: []};
const add = (id, message_type, content, more) =>
  conversation.messages.push({id, message_type, content, private: false, ...more});
add(10, 0, "parcel late");
function tell() {
  const data = {conversation, contact: {id: 5}, currentAgent: {id: 9, name: "Agent"}};
  frames[0].postMessage(JSON.stringify({event: "appContext", data}), "*");
}
document.querySelector("iframe").onload = tell;
onmessage = ({data}) => data === "chatwoot-dashboard-app:fetch-info" && tell();
</script>"""


@pytest.fixture(scope="module")
def world(toy_run, tmp_path_factory):
    log = tmp_path_factory.mktemp("desk") / "clicks.jsonl"
    with (
        site() as host,
        served(toy_run / "models/tf", "--log", log, "--origin", host.url, "--explore", OFFRL_TOKEN=TOKEN) as client,
        browser_page() as page,
    ):
        yield host, str(client.base_url).rstrip("/"), page, log


def opened(world, html, agent=None, host=None):
    own, server, page, _ = world
    host = host or own
    given = Signer(TOKEN).new_pass(agent, 1)
    host.pages["/"] = html.replace("SERVER", server).replace("HOST", host.url).replace("PASS", given)
    page.goto(host.url)
    return page


@pytest.fixture
def log(world):
    world[3].write_text("")
    return world[3]


def turns_in(log):
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    taken = {row["event"]: row["suggestion"] for row in rows if row["used"]}
    return [(r["conversation"], r["agent"], taken.get(r["event"]), r["sent_reply"]) for r in rows if not r["rank"]]


def ticket(page, name, question, **more):
    page.evaluate("show", {"conversation": name, "messages": [{"role": "user", "content": question}], **more})
    return page.locator(".offrl-lists span").all_text_contents()


def pick(page):
    """The lists are drawn at random, so any reply may come first."""
    suggestion = page.locator(".offrl-lists span").filter(has_not_text="____").first
    suggestion.click()
    return suggestion.text_content()


def send(page):
    with page.expect_response("**/feedback") as answer:
        page.evaluate("send()")
    assert answer.value.json() == {"stored": True}


def test_an_editable_element_takes_picks_and_completions_key_by_key(world, log):
    page = opened(world, DESK.replace("BOX", '<div id="box" contenteditable></div>'), "sam")
    ticket(page, 1, toy.QUESTIONS[0])
    first = pick(page)
    page.keyboard.type(" now")
    send(page)
    ticket(page, 2, toy.QUESTIONS[0])
    page.locator("#box").press_sequentially("ref")
    expect(page.locator(".offrl-offer span")).to_have_text("und sent")
    page.keyboard.press("ArrowRight")
    send(page)
    assert turns_in(log) == [("1", "sam", first, f"{first} now"), ("2", "sam", None, toy.GOOD)]
    assert json.loads(log.read_text().splitlines()[-1])["keystrokes"] == 4


def test_an_origin_that_was_not_named_gets_nothing(world):
    with site() as other:
        page = opened(world, DESK.replace("BOX", '<textarea id="box"></textarea>'), "sam", other)
        expect(page.get_by_role("status")).to_contain_text("no suggestions")
        opened(world, CHATWOOT, host=other)
        assert not page.frames[1].locator("#suggestions").count()


def zendesk_sdk():
    """The published SDK's modules, joined as its own build does."""
    archive = next((Path(__file__).parents[2] / ".venv-zendesk").glob("*.tgz"), None)
    if not archive:
        pytest.skip("Zendesk's SDK is not downloaded; run `make models`")
    with tarfile.open(archive) as package:
        sources = {
            name: package.extractfile(f"package/lib/{name}.js").read().decode() for name in ("utils", "client", "index")
        }
    modules = "".join(
        f"made['./{name}'] = (module => {{{text}; return module.exports}})({{}});" for name, text in sources.items()
    )
    return f"{{const made = {{}}, require = name => made[name]; {modules} window.ZAFClient = made['./index']}}"


def test_the_zendesk_app_suggests_inserts_and_logs_without_seeing_the_token(world, log, tmp_path):
    sdk, page, seen = zendesk_sdk(), world[2], []

    def proxy(request):
        """Zendesk's own, which alone knows a secure setting."""
        assert request["secure"] and request["url"] == f"{world[1]}/passes"
        headers = {name: value.replace("{{setting.token}}", TOKEN) for name, value in request["headers"].items()}
        headers["Content-Type"] = request["contentType"]
        return httpx.request(
            request["type"], request["url"], content=request["data"], headers=headers, trust_env=False
        ).json()

    page.route(ZENDESK_SDK, lambda route: route.fulfill(body=sdk, content_type="text/javascript"))
    page.expose_function("proxy", proxy)
    page.on("request", lambda request: seen.append(str(request.headers)))
    app = opened(world, ZENDESK).frame_locator("iframe")
    picked = pick(app)
    page.wait_for_function("inserted.length")
    (text,) = page.evaluate("inserted")
    page.evaluate("add(9, 'agent', 'internal', 'a note')")
    page.evaluate("text => add(9, 'agent', 'email', text + ' &amp; more')", text)
    expect(app.get_by_role("status")).to_have_text("Feedback stored.")
    assert turns_in(log) == [("31", "9", text, f"{text} & more")]
    assert text == picked and "a note" not in log.read_text() and TOKEN not in "".join(seen)

    said("zendesk-app", world[1], "--email", "it@example.com", "--out", tmp_path / "app.zip")
    manifest = json.loads(zipfile.ZipFile(tmp_path / "app.zip").read("manifest.json"))
    assert manifest["location"]["support"]["ticket_sidebar"]["url"] == f"{world[1]}/apps/zendesk"
    assert (manifest["domainWhitelist"], manifest["parameters"][0]["secure"]) == (["127.0.0.1"], True)


def test_the_chatwoot_app_copies_a_pick_and_logs_only_this_agents_new_reply(world, log):
    page = opened(world, CHATWOOT)
    app = page.frame_locator("iframe")
    picked = pick(app)
    page.locator("textarea").press("Control+v")
    text = page.locator("textarea").input_value()
    page.evaluate(
        """text => {
        conversation.messages.unshift({id: 1, message_type: 1, content: "older", private: false, sender: {id: 9}});
        add(11, 1, "a note", {private: true, sender: {id: 9}});
        add(12, 1, "a colleague's", {sender: {id: 8}});
        add("pending", 1, text, {sender: {id: 9}});
        tell();
        conversation.messages.at(-1).id = 13;
    }""",
        text,
    )
    expect(app.get_by_role("status")).to_have_text("Feedback stored.")
    assert text == picked and turns_in(log) == [("32", "9", text, text)]


def test_from_a_served_model_through_a_week_of_work_to_a_verdict_on_the_next(world, log, toy_run, tmp_path):
    """The agents know the helpful reply, which the live model does not put first."""
    draw, did = random.Random(0), {"alex": Counter(), "sam": Counter()}
    for agent, counts in did.items():
        page = opened(world, DESK.replace("BOX", '<textarea id="box"></textarea>'), agent)
        for number in range(35):
            shown = ticket(page, f"{agent}-{number}", draw.choice(toy.QUESTIONS), fields={"plan": "gold"})
            takes = toy.GOOD in shown and draw.random() < 0.8
            typed = "!" * (draw.random() < 0.2) if takes else toy.GOOD
            page.locator(".offrl-lists button").nth(shown.index(toy.GOOD)).click() if takes else page.focus("#box")
            page.keyboard.type(typed)
            send(page)
            counts.update(turns=1, shown=bool(shown), taken=takes, edited=takes and bool(typed))
            counts.update(keystrokes_saved=(len(toy.GOOD) - 1) * takes)
    rated = {"conversation": "sam-0", "satisfaction": 5}
    httpx.post(f"{world[1]}/feedback", json=rated, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False)
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    for row in rows:  # the week has passed in seconds
        row["time"] = (datetime(2026, 1, 5) + timedelta(hours=4 * int(row["conversation"].split("-")[1]))).isoformat()
    week = tmp_path / "week.jsonl"
    week.write_text("".join(json.dumps(row) + "\n" for row in rows))

    found = json.loads(said("usage", week, "--by", "plan", "--json"))
    total = dict(sum(did.values(), Counter()))
    for figures, wanted in [
        *((found["by"]["agent"][agent], dict(counts)) for agent, counts in did.items()),
        (found["by"]["week"]["2026-W02"], total),
        (found["by"]["plan"]["gold"], total | {"rated": 1, "satisfaction": 5}),
    ]:
        assert {key: figures[key] for key in wanted} == wanted
    assert found["refused"][0]["text"] == toy.USUAL and 0 < total["edited"] < total["taken"] < total["turns"]

    out = tmp_path / "next"
    done = said("retrain", toy_run / "models/tf", week, "--out", out)
    assert done.endswith(f"{out}/models/tf is better than the live model.\n")
    results = json.loads((out / "results.json").read_text())
    assert (results["verdict"]["reference"], results["setup"]["turns"]) == ("live", 22)
    assert sum(results["setup"]["data"][split]["turns"] for split in ("train", "dev")) == 66 + 11 + 48
    assert (results["replay"]["tf"]["turns"], toy.first_reply(out / "models/tf")) == (22, toy.GOOD)
