import json

import pytest
from typer.testing import CliRunner

import offrl
from offrl.cli.app import app
from offrl.core.storage.folder import Folder
from offrl.data.shards import read_dialogues
from offrl.data.text.cleaning import Cleaning
from tests.support import toy

EVERYTHING = Cleaning(True, True, ("email", "phone", "card"), "US", {"order": r"\bA\d{5}\b"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@ann @bob_1: ask @shop today ^JK", "ask [handle] today"),
        ("It has shipped. -Sam", "It has shipped."),
        ("It has shipped.\n\nKind regards,\nSam Lee", "It has shipped."),
        ("Write to a.b+c@example.co.uk, please.", "Write to [email], please."),
        ("Call (202) 555-0143 or +44 20 7946 0958.", "Call [phone] or [phone]."),
        ("Card 4111 1111 1111 1111 or 378282246310005.", "Card [card] or [card]."),
        ("Order A12345 is late.", "Order [order] is late."),
        ("Parcel 4111111111111112 costs $12.50 - Monday is fine", None),
        ("Card no-4111111111111111, exp 2027 4111 1111 1111 1111", "Card no-[card], exp 2027 [card]"),
        ("Choose:\n- Refund.\n- Store Credit", None),
        ("Type this.\n/Cancel", None),
        ("Use the drop-Down. Thanks, Maria", None),
    ],
)
def test_cleaning_removes_what_it_names_and_nothing_else(text, expected):
    assert EVERYTHING.text(text, "assistant") == (expected or text)
    assert Cleaning().text(text, "assistant") == text


def test_a_number_is_masked_as_its_digits_would_be():
    cleaning = Cleaning(mask=["phone", "card"], patterns={"one": r"^\d$"})
    fields = {"phone": 2125550123, "card": 4111111111111111.0, "csat": 5, "total": 1234567.5, "order": 1234567}
    assert cleaning.masked(fields) == fields | {"phone": "[phone]", "card": "[card]"}


def test_only_agents_sign():
    assert EVERYTHING.text("It is late. -Ann", "user") == "It is late. -Ann"


def test_a_model_cleans_when_serving_as_it_did_in_training(toy_job, tmp_path):
    logs = toy.write_corpus(tmp_path / "logs")
    for path in logs.iterdir():
        path.write_text(path.read_text().replace("parcel late", "@shop mail me at ann@example.com"))
    job = toy_job(tmp_path / "run", clean={"handles": True, "mask": "email"}, base={"epochs": 1})
    offrl.run(job, [f"data.path={logs}", "evaluate.top_k=1"])
    folder = Folder.at(tmp_path / "run/dialogues")
    trained_on = {d.messages[0].content for name in folder.children() for d in read_dialogues(folder, name)}
    assert trained_on == {"mail me at [email]", *toy.QUESTIONS[1:]}
    model = offrl.load(tmp_path / "run/models/tf")
    model.suggest([{"role": "user", "content": "@other mail me at bob@example.org"}])
    ((prompt, _),) = model._pipeline.cache._kept.values()
    assert model._pipeline.renderer.decode(prompt) == "mail me at [email]"


def test_inspect_shows_what_was_understood(tmp_path):
    rows = ["1,ann,Mail ann@example.com", "1,sam,Done \x1b[2J", "1,ann, ", "2,bob,Hi", "3,bob,Hi"]
    (tmp_path / "a.csv").write_text("Report\nchat,speaker,text\n" + "\n".join(rows))
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path / "a.csv"), "agent=sam"], catch_exceptions=False).stdout
    for expected in [
        "one message a row (conversation: 'chat', speaker: 'speaker', text: 'text')",
        "3 dialogues, 4 messages, 1 agent turns",
        "1 blank messages dropped",
        "2 dialogues with no agent turn",
        "1 dialogues repeat an earlier one",
        "messages in a dialogue: median 1, 95th percentile 2, most 2",
        "1  Done \\u001b[2J",
        "1 e-mail addresses are masked",
        "<_soc_><_cus_start_>Mail [email]<_cus_end_><_rep_start_>Done",
    ]:
        assert expected in shown
    converted = (
        CliRunner().invoke(app, ["convert", str(tmp_path / "a.csv"), "data.agent=sam", "clean.mask=email"]).stdout
    )
    assert json.loads(converted.splitlines()[0])["messages"][0]["content"] == "Mail [email]"
