"""Each help desk's export, as JSON and as a table. Every chat here is synthetic."""

import csv
import json
import random

import pytest

import offrl
from offrl.core.config.data import Reading
from offrl.core.errors import UserError
from offrl.data.dialogue import CUSTOMER
from offrl.data.formats.fields import flattened
from offrl.data.formats.names import Reader
from offrl.data.reading import read_corpus
from tests.support.commands import lines, said

CHAT = [
    ("user", "My lamp flickers."),
    ("assistant", "Which bulb is in it?"),
    ("note", "Do not offer a voucher."),
    ("user", "An LED & a dimmer."),
    ("assistant", "That is the cause."),
]
SPOKEN = [message for message in CHAT if message[0] != "note"]


def html(text):
    return f"<p>{text.replace('&', '&amp;').replace('<', '&lt;')}</p>"


def stamp(index):
    return f"2025-03-14T10:{index:02}:07Z"


def zendesk(n, role, text):
    author = 71 if role == "user" else 900 + n
    return {"id": n, "author_id": author, "body": text, "html_body": html(text), "public": role != "note"} | {
        "created_at": stamp(n),
        "via": {"channel": "web"},
    }


def intercom(n, role, text):
    author = {"type": "lead" if role == "user" else "admin", "id": role[0]}
    kind = "note_and_reopen" if role == "note" else "comment"
    return {"id": n, "part_type": kind, "body": html(text), "author": author, "created_at": 1741946400 + n}


def freshdesk(n, role, text):
    flags = {"incoming": role == "user", "private": role == "note"}
    return {
        "id": n,
        "body": html(text),
        "body_text": text,
        "user_id": 5,
        "ticket_id": 1,
        "created_at": stamp(n),
    } | flags


def chatwoot(n, role, text):
    sender = {"id": 3, "type": "contact" if role == "user" else "user"}
    kind = {"message_type": int(role != "user"), "private": role == "note"}
    return {"id": n, "content": text, "conversation_id": 1, "created_at": 1741946400 + n, "sender": sender} | kind


def livechat(n, role, text):
    visibility = "agents" if role == "note" else "all"
    author = "c" if role == "user" else "a"
    return {"id": n, "type": "message", "text": text, "author_id": author, "visibility": visibility} | {
        "created_at": stamp(n)
    }


def salesforce(n, role, text):
    creator = {"UserType": "CspLitePortal" if role == "user" else "Standard"}
    return {"Id": f"00a{n}", "ParentId": "1", "CommentBody": text, "IsPublished": role != "note"} | {
        "CreatedBy": creator,
        "CreatedDate": stamp(n),
    }


def each(write, chat, start=0):
    return [write(n, *message) for n, message in enumerate(chat)][start:]


def intercom_ticket(chat):
    source = {key: intercom(0, *chat[0])[key] for key in ("body", "author")}
    parts = {"conversation_parts": each(intercom, chat, 1)}
    return {"conversation_parts": parts, "id": "1", "created_at": 1741946400, "source": source}


def livechat_ticket(chat):
    events = each(livechat, chat)
    users = [{"id": "c", "type": "customer"}, {"id": "a", "type": "agent"}]
    return {"id": "1", "users": users, "threads": [{"events": events[2:]}, {"events": events[:2]}]}


def freshdesk_ticket(chat):
    opening = {"description_text": chat[0][1], "requester_id": 71, "created_at": stamp(0)}
    return {"conversations": each(freshdesk, chat, 1), "id": 1, **opening}


EXPORTS = {
    "zendesk": lambda chat: {"id": 1, "requester": {"id": 71, "role": "end-user"}, "comments": each(zendesk, chat)},
    "zendesk list": lambda chat: {"tickets": [{"id": 1, "requester_id": 71, "comments": each(zendesk, chat)}]},
    "intercom": intercom_ticket,
    "intercom list": lambda chat: {"type": "conversation.list", "conversations": [intercom_ticket(chat)]},
    "freshdesk": freshdesk_ticket,
    "freshdesk rows": lambda chat: each(freshdesk, chat),
    "chatwoot": lambda chat: {"meta": {}, "payload": each(chatwoot, chat)},
    "chatwoot list": lambda chat: [{"id": 1, "messages": each(chatwoot, chat)}],
    "livechat": lambda chat: {"chats": [livechat_ticket(chat)]},
    "chatwoot page": lambda chat: {"data": {"payload": [{"id": 1, "messages": each(chatwoot, chat)}]}},
    "zendesk one": lambda chat: {"ticket": EXPORTS["zendesk"](chat)},
    "salesforce case": lambda chat: {"Id": "1", "CaseComments": {"records": each(salesforce, chat)}},
    "salesforce": lambda chat: {"totalSize": len(chat), "records": each(salesforce, chat)},
}
TABLES = {
    zendesk: {"ticket_id": 1, "requester_id": 71},
    intercom: {"conversation_id": 1},
    freshdesk: {},
    chatwoot: {},
    salesforce: {},
}


def saved_json(folder, value):
    (folder / "export.json").write_text(json.dumps(value))
    return folder / "export.json"


def saved_table(folder, rows):
    rows = list(map(flattened, rows))
    with (folder / "export.csv").open("w", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder / "export.csv"


def read(path, **options):
    reader = Reader(Reading(**options))
    return [[(m.role, m.content) for m in d.messages] for _, d in read_corpus(str(path), reader)], reader


@pytest.mark.parametrize("export", EXPORTS)
def test_json_needs_no_options_and_notes_are_dropped_or_become_context(export, tmp_path):
    path = saved_json(tmp_path, EXPORTS[export](CHAT))
    found, reader = read(path)
    assert (found, reader.counts["internal notes dropped"], reader.warnings()) == ([SPOKEN], 1, [])
    assert [dialogue["id"] for dialogue in offrl.read(path)] == ["1"]
    assert read(path, notes=True)[0] == [[(role.replace("note", "system"), text) for role, text in CHAT]]


@pytest.mark.parametrize("desk", TABLES, ids=lambda desk: desk.__name__)
def test_the_same_names_work_as_a_tables_columns(desk, tmp_path):
    assert read(saved_table(tmp_path, [row | TABLES[desk] for row in each(desk, CHAT)]))[0] == [SPOKEN]


def test_a_table_that_does_not_say_who_is_who_takes_an_option(tmp_path):
    path = saved_table(tmp_path, [row | {"chat_id": 1} for row in each(livechat, CHAT)])
    with pytest.raises(UserError, match=r"data\.agent=.*data\.opener=customer"):
        read(path)
    assert read(path, agent="a")[0] == read(path, opener="customer")[0] == [SPOKEN]


def test_someone_copied_into_a_zendesk_ticket_is_no_agent(tmp_path):
    ticket = EXPORTS["zendesk"](SPOKEN) | {"collaborator": [{"id": 901, "role": "end-user"}]}
    assert [role for role, _ in read(saved_json(tmp_path, ticket))[0][0]] == ["user", "user", "user", "assistant"]


@pytest.mark.parametrize("export", [name for name in EXPORTS if name not in ("freshdesk rows", "chatwoot list")])
def test_an_apis_answers_may_be_saved_one_on_each_line(export, tmp_path):
    (tmp_path / "pages.jsonl").write_text(json.dumps(EXPORTS[export](CHAT)))
    assert read(tmp_path / "pages.jsonl")[0] == [SPOKEN]


def test_messages_of_several_tickets_stay_apart_and_an_empty_ticket_is_counted(tmp_path):
    rows = [row | {"ticket_id": ticket} for ticket in (1, 2) for row in each(freshdesk, CHAT)]
    assert read(saved_json(tmp_path, {"conversations": rows}))[0] == [SPOKEN, SPOKEN]
    empty = EXPORTS["zendesk"]([]) | {"custom_fields": [{"id": 1}]}
    found, reader = read(saved_json(tmp_path, [empty, EXPORTS["zendesk"](CHAT)]))
    assert (found, reader.counts["empty dialogues dropped"]) == ([SPOKEN], 1)


@pytest.mark.parametrize(
    ("column", "reply", "note", "options"),
    [
        ("Comment public", "true", "false", {}),
        ("Public Case Commented", 1, 0, {}),
        ("Internal Note", "No", "Yes", {}),
        ("Public", "WAHR", "FALSCH", {}),
        ("Public", "Public", "Private", {}),
        ("Comment Type", "Public reply", "Internal comment", {}),
        ("Customer visible", "yes", "no", {"columns": {"note": "Customer visible"}}),
        ("Channel", "Email", "Internal note", {}),
        ("Hidden", "", "1", {"columns": {"note": "Hidden"}}),
    ],
)
def test_the_ways_a_table_marks_a_note(tmp_path, column, reply, note, options):
    rows = [
        {"chat": 1, "role": r.replace("note", "agent"), "text": t, column: note if r == "note" else reply}
        for r, t in CHAT
    ]
    assert read(saved_table(tmp_path, rows), **options)[0] == [SPOKEN]


def test_a_message_of_two_keys_whose_role_is_note_is_a_note(tmp_path):
    path = saved_json(tmp_path, [{"messages": [{"role": role, "content": text} for role, text in CHAT]}])
    assert read(path)[0] == [SPOKEN]


def test_a_note_flag_that_cannot_be_read_or_found_is_refused(tmp_path):
    path = saved_table(tmp_path, [{"chat": 1, "role": "agent", "text": "hi", "public": "maybe"}])
    with pytest.raises(UserError, match=r"may be an internal note.*data\.columns\.note=none"):
        read(path)
    with pytest.raises(UserError, match="no column 'Hiden'"):
        read(path, columns={"note": "Hiden"})
    assert read(path, columns={"note": "none"})[0] == [[("assistant", "hi")]]


@pytest.mark.parametrize(
    "others", [{"ts": 1, "user": "u", "type": "chat"}, {"message_type": "text", "private": 0}, {"message_type": 0}]
)
def test_a_table_that_shares_a_vendors_column_names_is_read_as_any_other(tmp_path, others):
    rows = [{"conversation_id": 1, "sender_type": "agent", "content": "if x<3 or y>4"} | others]
    assert read(saved_table(tmp_path, rows))[0] == [[("assistant", "if x<3 or y>4")]]


def test_what_nobody_wrote_is_counted(tmp_path):
    rows = [*each(chatwoot, SPOKEN), chatwoot(9, "assistant", "Assigned to Billing") | {"message_type": 2}]
    found, reader = read(saved_json(tmp_path, rows))
    assert (found, reader.counts["events, automatic and deleted messages dropped"]) == ([SPOKEN], 1)


def test_a_slack_thread_spans_days_and_the_exports_other_files_are_skipped(tmp_path):
    def message(n, role, text):
        user = "U1" if role == "user" else "UA"
        return {"type": "message", "user": user, "text": text.replace("&", "&amp;"), "ts": f"174194640{n}.000100"}

    thread = [row | {"thread_ts": "1741946400.000100"} for row in each(message, SPOKEN)]
    joined = message(5, "user", "<@U1> has joined") | {"subtype": "channel_join"}
    (tmp_path / "help").mkdir()
    files = {"channels.json": [{"id": "C1"}], "users.json": [{"id": "U1"}], "help/2025-03-13.json": [joined]}
    files |= {"help/2025-03-14.json": thread[:1], "help/2025-03-15.json": [*thread[1:], message(6, "user", "hi all")]}
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    found, reader = read(tmp_path, agent="UA")
    assert found == read(tmp_path / "help", agent="UA")[0] == [SPOKEN]
    assert reader.counts["messages outside any thread dropped"] == 1


@pytest.mark.parametrize("seed", range(5))
def test_every_message_is_kept_or_counted(seed, tmp_path):
    draw = random.Random(seed)
    kinds = [draw.choice(["user", "assistant", "note"]) for _ in range(20)]
    chat = [
        ("user", "hello"),
        *((kind, draw.choice(["", " ", "ok", "a < b", f"n {n}"])) for n, kind in enumerate(kinds)),
    ]
    expected = [(role, text) for role, text in chat if role != "note" and text.strip()]
    own = {"messages": [{"role": r.replace("note", "agent"), "content": t, "private": r == "note"} for r, t in chat]}
    writers = [lambda export=export: saved_json(tmp_path, export(chat)) for export in EXPORTS.values()]
    writers += [lambda d=d: saved_table(tmp_path, [row | TABLES[d] for row in each(d, chat)]) for d in TABLES]
    for write in [*writers, lambda: saved_json(tmp_path, own)]:
        found, reader = read(write())
        dropped = sum(count for name, count in reader.counts.items() if name.endswith("dropped"))
        assert (found, reader.counts["messages"] + dropped) == ([expected], len(chat))


def test_fields_are_kept_masked_and_listed_beside_what_is_unused(tmp_path):
    fields = {"brand": "Lux", "satisfaction_rating": {"score": "good"}, "subject": "from ann@example.com"}
    path = saved_json(tmp_path, EXPORTS["zendesk"](CHAT) | fields | {"audits": [{"id": 1}]})
    (found,) = lines("convert", path, "clean.mask=[email]")
    assert found["fields"].pop(CUSTOMER)
    assert found["fields"] == {"brand": "Lux", "satisfaction_rating.score": "good", "subject": "from [email]"}
    assert next(offrl.read(saved_json(tmp_path, found))) == found
    rows = [row | {"Brand": "Lux", "Length": row["id"]} for row in each(freshdesk, CHAT)]
    shown = said("inspect", saved_table(tmp_path, rows), "data.sheet=One", "data.roles.Sam=user")
    assert "not trained on\n  Brand, in 1\n" in shown
    assert "Unused columns and keys\n  Length\n" in shown
    assert "data.sheet has no effect" in shown
    assert "`Sam` in data.roles has no effect" in shown


def test_masking_reaches_a_messages_other_keys(tmp_path):
    comment = {"author_id": 7, "body": "I am ann@example.com", "plain_body": ["I am ann@example.com"]}
    path = saved_json(tmp_path, {"id": 1, "comments": [comment, {"author_id": 9, "body": "Thanks"}]})
    with pytest.raises(UserError, match=r"author_id, body.*data\.columns\.speaker"):
        said("convert", path)
    shown = said("convert", path, "columns.speaker=author_id", "agent=9", "clean.mask=[email]")
    assert (shown.count("[email]"), "example.com" in shown) == (2, False)


def test_html_is_text_unless_it_is_what_someone_typed(tmp_path):
    texts = ["<div>One<br>t<b>wo</b> &amp; three</div>", "<div> is lost in <body>"]
    path = saved_table(tmp_path, [{"chat": 1, "role": "agent", "text": text} for text in texts])
    assert [text for _, text in read(path)[0][0]] == ["One\ntwo & three", texts[1]]
    assert [text for _, text in read(path, html=False)[0][0]] == texts
