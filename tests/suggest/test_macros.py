"""Macros from a file to a served suggestion. The desk here is synthetic."""

import json
from contextlib import closing

import pytest
from fastapi.testclient import TestClient

import offrl
from offrl.core.config.macros import Macro
from offrl.core.errors import UserError
from offrl.data.dialogue import Dialogue, Message
from offrl.data.text.cleaning import Cleaning
from offrl.serving.app import create_app
from offrl.serving.batcher import Batcher
from offrl.serving.service import SuggestionService
from offrl.serving.trial import Trial
from offrl.suggest.macros.picks import picks_of, placeholder_sources
from offrl.suggest.macros.templates import applicable, as_cleaned, filled, known_values, values_in
from tests.support.commands import lines, said

TOPICS = {
    "my parcel is late": {"id": "late", "text": "Sorry that your parcel is late. It is in {place}."},
    "my flight was cancelled": {"id": "flight", "text": "Sorry that your flight was cancelled.", "brand": "Air"},
    "I want a refund": {"id": "refund", "text": "I have started your refund, {{first_name}}."},
    "the lamp is broken": {"id": "broken", "text": "We will replace the broken lamp."},
}
MACROS = [{"id": 7, "text": "Thanks!"}, *TOPICS.values()]


def chat(question, city="Leeds"):
    return [{"role": "user", "content": question}, {"role": "tool", "content": json.dumps({"parcel": {"city": city}})}]


@pytest.fixture(scope="module")
def run(toy_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("macros")
    records = []
    for n in range(120):
        question, macro = list(TOPICS.items())[n % 4]
        text = macro["text"].replace("{place}", f"Town {n}").replace("{{first_name}}", "Sam")
        closing_turns = [{"role": "user", "content": "bye"}, {"role": "assistant", "content": "Thanks!"}]
        messages = [*chat(question, f"Town {n}"), {"role": "assistant", "content": text}, *closing_turns]
        records.append({"id": n, "brand": "Air", "csat": n, "messages": messages})
    for name, rows in (("chats", records), ("macros", MACROS)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = toy_job(folder / "run", data={"path": str(folder / "chats.jsonl")}, base={"epochs": 1})
    job["evaluate"] |= {"top_k": 1, "perplexity": None}
    offrl.run(job)
    job["suggest"]["macros"] = str(folder / "macros.jsonl")
    return folder, offrl.run(job)


def ids(suggestions):
    return [each["id"] for each in suggestions]


def test_the_report_measures_the_ranker_and_adding_it_retrains_nothing(run):
    folder, results = run
    found = results["macros"]
    assert found["rankers"]["learnt"]["first"]["mean"] == 1 > found["rankers"]["commonest next"]["first"]["mean"]
    assert (found["placeholders"]["as_sent"] > 0, found["placeholders"]["otherwise"]) == (True, 0)
    assert "own macro" in (folder / "run/report.html").read_text()
    assert len(list(folder.glob("run/stages/tf-*"))) == 1
    assert said("prune", folder / "run").startswith("Removed 0 ")


def test_the_pick_comes_first_with_its_id_and_its_placeholders_filled(run):
    model = offrl.load(run[0] / "run/models/tf", approved=run[0] / "macros.jsonl")
    assert [model.suggest(chat(question))[0]["id"] for question in TOPICS] == ids(TOPICS.values())
    late = model.suggest(chat("my parcel is late"), 1)[0]
    assert (late["text"], late["confidence"] > 0.8) == ("Sorry that your parcel is late. It is in Leeds.", True)
    named, unnamed = (model.suggest(chat("I want a refund"), 1, fields=f)[0] for f in ({"First Name": "Ann"}, {}))
    assert (named["text"][-4:], named["blanks"], unnamed["text"][-5:], unnamed["blanks"]) == ("Ann.", 0, "____.", 1)
    assert "flight" not in ids(model.suggest(chat("my flight was cancelled"), 9, fields={"brand": "Rail"}))
    assert ids(model.suggest(chat("my parcel is late"), typed="th")) == ["7"]


def test_a_macro_that_is_new_is_ranked_by_its_words(run):
    renamed = [macro | {"id": f"new {macro['id']}", "text": f"Hello. {macro['text']}"} for macro in MACROS]
    model = offrl.load(run[0] / "run/models/tf")
    firsts = [model.suggest(chat(question), macros=renamed)[0]["id"] for question in TOPICS]
    assert firsts == ids(renamed[1:])


def test_the_server_and_the_command_take_fields_and_macros(run, tmp_path):
    model = run[0] / "run/models/tf"
    asked = {"messages": chat("I want a refund"), "fields": {"first_name": "Ann"}}
    with closing(Batcher({"tf": offrl.load(model)}, 2)) as batcher:
        client = TestClient(create_app(SuggestionService(batcher, None, Trial())), "http://localhost")
        answer = client.post("/suggest", json=asked | {"macros": MACROS}).json()
        assert (list(answer), answer["suggestions"][0]["id"]) == (["id", "suggestions"], "refund")
        assert "tool messages" in client.post("/suggest", json=asked).json()["warnings"][0]
        assert client.post("/suggest", json=asked | {"macros": [{"id": "a"}]}).status_code == 422
    (tmp_path / "chat.jsonl").write_text(json.dumps(asked))
    assert lines("suggest", model, tmp_path / "chat.jsonl", "--approved", run[0] / "macros.jsonl") == [
        {"suggestions": answer["suggestions"]}
    ]


def test_a_model_that_learnt_no_picks_still_matches_and_fills_macros(toy_run):
    found = offrl.load(toy_run / "models/tf").suggest(chat("hi"), 9, fields={"brand": "Rail"}, macros=MACROS[:3])
    assert {each["id"]: each["blanks"] for each in found} == {"7": 0, "late": 1}


def test_masked_chats_show_a_pick_and_teach_no_placeholder():
    cleaning, macro = Cleaning(mask=["email"]), Macro(id="m", text="Sent to {email} by help@example.com.")
    found = Message("tool", '{"agent_email": "bo@example.com"}')
    messages = cleaning.messages([found, Message("assistant", "Sent to ann@example.com by help@example.com.")])
    (pick,) = picks_of(Dialogue("a", messages), [as_cleaned(macro, cleaning)])
    assert (pick.macro.id, placeholder_sources([pick] * 5)) == ("m", {})


def test_templates():
    macro = Macro(id="m", text="{a} and {b}.", brand=["X", "y"])
    assert [values_in(text, macro) for text in ("1  and 2.", "1 or 2.")] == [["1", "2"], None]
    assert filled(macro, {"a": "{b}", "b": "\\1"}, {}) == ("{b} and \\1.", 0)
    assert filled(Macro(text="Type {a}"), {"a": "1"}, {}) == ("Type {a}", 0)
    tools = [Message("tool", text) for text in ('{"v": "14.0", "items": [{"sku": 1}]}', '{"note": "\\ud83d"}')]
    assert known_values(tools, {}) == {"v": "14.0"}
    assert not applicable([Macro(text="a", custom={"brand": "x"})], {"custom": {"brand": "y"}})
    assert [bool(applicable([macro], f)) for f in ({"Brand": "Y"}, {"brand": "z"}, {})] == [True, False, True]


@pytest.mark.parametrize(
    ("content", "fault"), [('{"id": 1, "text": "a"}\n' * 2, "two macros"), ("{", "line 1"), ('{"id": 1}', "text")]
)
def test_a_bad_file_is_refused_before_any_training(toy_job, tmp_path, content, fault):
    (tmp_path / "macros.jsonl").write_text(content)
    with pytest.raises(UserError, match=fault):
        offrl.run(toy_job(tmp_path / "run", suggest={"macros": str(tmp_path / "macros.jsonl")}))
    assert not (tmp_path / "run").exists()


def test_a_placeholder_may_have_any_spacing_and_takes_no_unnamed_value():
    macro = Macro(id="a", text="Hi {{  name\n}}, it is in {city}.")
    assert filled(macro, known_values([], {"#": "7", "name": "Ann"}), {}) == ("Hi Ann, it is in ____.", 1)
    assert values_in("Hi Ann, it is in Leeds.", macro) == ["Ann", "Leeds"]
