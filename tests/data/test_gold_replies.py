"""Only what a person wrote to the customer is a gold reply. Every chat here is synthetic."""

import json

import pytest

from offrl.core.config.data import Reading
from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import Event
from offrl.data.dialogue import CUSTOMER
from offrl.data.formats.names import Reader
from offrl.data.reading import read_corpus
from tests.data.test_help_desks import (
    CHAT,
    EXPORTS,
    SPOKEN,
    chatwoot,
    each,
    freshdesk,
    freshdesk_ticket,
    intercom,
    intercom_ticket,
    livechat_ticket,
    read,
    salesforce,
    saved_json,
    saved_table,
    stamp,
    zendesk,
)
from tests.support.commands import lines, said

ASKED = {"role": "user", "content": "My lamp flickers."}
REPLY = "Which bulb is in it?"


def dialogues(path, **options):
    return [dialogue for _, dialogue in read_corpus(str(path), Reader(Reading(**options)))]


def gold(path, **options):
    return [d.messages[turn].content for d in dialogues(path, **options) for turn in d.agent_turns]


def gorgias(n, role, text):
    flags = {"from_agent": role != "user", "public": role != "note", "rule_id": None, "failed_datetime": None}
    body = {"body_text": f"{text}\nEarlier words", "stripped_text": text, "sender": {"id": 71 if role == "user" else 9}}
    return {"id": n, "ticket_id": 1, "created_datetime": stamp(n)} | flags | body


def logged(n, role, text):
    author = {"type": "user" if role == "user" else "agent", "zen:support:user_id": 71 if role == "user" else 9}
    event = {"id": f"e{n}", "reference": f"zen:ticket_event:{n}", "created_at": stamp(n), "author": author}
    if role == "note":
        content = {"type": "html", "body": f"<div>{text}</div>"}
        return event | {"type": "Comment", "content": content, "metadata": {"public": False}}
    return event | {"type": "Messaging::ConversationMessage", "content": {"type": "text", "text": text}, "metadata": {}}


def slack(n, role, text):
    user = "U1" if role == "user" else "UA"
    return {"type": "message", "user": user, "text": text, "ts": f"174194640{n}.0001", "thread_ts": "1741946400.0001"}


def generic(n, role, text):
    return {"chat": 1, "sender": role.replace("assistant", "agent"), "text": text}


@pytest.mark.parametrize(
    ("write", "marks"),
    [
        (intercom, {"author": {"type": "bot", "id": "b"}}),
        (intercom, {"author": {"type": "admin", "id": "b", "from_ai_agent": True}}),
        (chatwoot, {"sender": {"id": 1, "type": "agent_bot"}}),
        (chatwoot, {"content_attributes": {"automation_rule_id": 4}}),
        (chatwoot, {"status": "failed"}),
        (zendesk, {"type": "VoiceComment"}),
        (zendesk, {"via": {"channel": "rule"}}),
        (gorgias, {"rule_id": 3}),
        (gorgias, {"failed_datetime": stamp(9)}),
        (logged, {"author": {"type": "bot"}}),
        (slack, {"user": "UB", "bot_id": "B1"}),
        (generic, {"sender": "Bot"}),
        (generic, {"is_bot": True}),
    ],
)
def test_what_no_agent_sent_is_never_gold_and_is_counted(tmp_path, write, marks):
    rows = [row | {"ticket_id": 1} if write in (zendesk, intercom, logged) else row for row in each(write, SPOKEN)]
    rows = [row | {"requester_id": 71} for row in rows]
    rows[1] |= marks
    path = saved_json(tmp_path, rows)
    options = {"agent": "UA"} if write is slack else {}
    assert gold(path, **options) == ["That is the cause."]
    found, reader = read(path, **options)
    assert [text for role, text in found[0] if role == "user"] == [SPOKEN[0][1], SPOKEN[2][1]]
    assert sum(n for name, n in (reader.counts + reader.remarks).items() if "automat" in name) == 1


def test_greetings_and_campaigns_are_context(tmp_path):
    chat = livechat_ticket(SPOKEN)
    chat["threads"][1]["events"][1]["properties"] = {"lc2": {"welcome_message": True}}
    campaign = intercom_ticket(SPOKEN[1:])
    campaign["source"]["delivered_as"] = "automated"
    assert gold(saved_json(tmp_path, [chat, campaign])) == ["That is the cause."] * 2


@pytest.mark.parametrize(("last", "expected"), [("bot", ["Hello", "Bye"]), ("agent", ["Bye"])])
def test_a_bot_is_the_agent_only_where_there_is_no_other(tmp_path, last, expected):
    chat = [{"role": "bot", "content": "Hello"}, ASKED, {"role": last, "content": "Bye"}]
    for path in (saved_json(tmp_path, {"messages": chat}), saved_table(tmp_path, [m | {"chat": 1} for m in chat])):
        assert gold(path) == expected
        assert gold(path, roles={"bot": "assistant"}) == ["Hello", "Bye"]


@pytest.mark.parametrize("customer", ["Ina Berg", "Web\xa0User 6aeb29"])
def test_a_zendesk_transcript_is_split(tmp_path, customer):
    transcript = (
        f"(10:00:01) {customer}: My lamp\nflickers.\n(10:00:02) Lux Bot: One moment.\n"
        f"(10:00:03) *** Bo joined the chat ***\n(10:00:09) Bo: {REPLY}"
    )
    comments = [zendesk(0, "user", "Conversation with Web User 6aeb29"), zendesk(2, "assistant", "Any news?")]
    comments.insert(1, zendesk(1, "note", transcript) | {"author_id": -1, "via": {"channel": "chat_transcript"}})
    comments.append(zendesk(3, "note", "(10:00:09) Bo: pasted"))
    path = saved_json(tmp_path, {"id": 1, "requester": {"id": 71, "name": "Ina Berg"}, "comments": comments})
    assert read(path)[0][0][:2] == [("user", "My lamp\nflickers."), ("assistant", "One moment.")]
    assert gold(path) == [REPLY, "Any news?"]


def test_a_transcript_of_strangers_asks_who_is_who(tmp_path):
    comment = zendesk(0, "user", f"(10:00:01) Ina: Hi\n(10:00:09) Bo: {REPLY}")
    path = saved_json(tmp_path, {"id": 1, "requester_id": 71, "comments": [comment]})
    with pytest.raises(UserError, match=r"'Ina'.*data\.agent"):
        read(path)
    assert gold(path, agent="Bo") == gold(path, opener="customer") == [REPLY]


def with_both_senders(row):
    sender = row["sender"]
    return row | {"sender_id": sender["id"], "sender_type": sender["type"].title(), "source_id": f"m{row['id']}"}


def partner(row):
    return row | {"CreatedBy": {"UserType": row["CreatedBy"]["UserType"].replace("CspLitePortal", "PowerPartner")}}


LATER_COMMENTS = [partner(row) for row in each(salesforce, CHAT, 1)]
LAYOUTS = {
    "conversation log": {"events": each(logged, CHAT), "meta": {"has_more": False}},
    "gorgias page": {"data": each(gorgias, CHAT)[::-1], "meta": {"next_cursor": None}},
    "gorgias ticket": {"id": 1, "customer": {"id": 71}, "messages": each(gorgias, CHAT)[::-1]},
    "chatwoot page": {"meta": {}, "payload": [with_both_senders(row) for row in each(chatwoot, CHAT)]},
    "chatwoot ticket": {"id": 1, "messages": [with_both_senders(row) for row in each(chatwoot, CHAT)]},
    "salesforce case": {"Id": "1", "Description": CHAT[0][1], "CaseComments": {"records": LATER_COMMENTS}},
    "salesforce rows": {"records": [row | {"Parent": {"Description": CHAT[0][1]}} for row in LATER_COMMENTS[::-1]]},
    "undated freshdesk": {key: value for key, value in freshdesk_ticket(CHAT).items() if key != "created_at"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_whole_chat_in_order(tmp_path, layout):
    found, reader = read(saved_json(tmp_path, LAYOUTS[layout]))
    assert (found, reader.warnings()) == ([SPOKEN], [])


def test_a_chat_with_a_description_is_no_salesforce_case(tmp_path):
    chat = {"Description": "Lamps", "messages": [{"from": "human", "value": "Hi"}]}
    assert read(saved_json(tmp_path, chat))[0] == [[("user", "Hi")]]


@pytest.mark.parametrize(
    ("export", "warning"),
    [
        ({"conversations": [{"id": 1, "source": intercom_ticket(CHAT)["source"]}]}, "no parts"),
        (intercom_ticket([("user", f"line {n}") for n in range(501)]), "last 500"),
        (freshdesk_ticket([("user", f"line {n}") for n in range(11)]), "exactly ten"),
        ([{"id": 1, "description_text": "Hi", "requester_id": 71}], "no replies"),
        ({"events": each(logged, CHAT), "meta": {"has_more": True}}, "another page"),
        ([{"id": 1, "messages": each(chatwoot, CHAT, 4), "last_non_activity_message": None}], "last message"),
    ],
    ids=range(6),
)
def test_an_export_that_was_cut_short_brings_a_warning(tmp_path, export, warning):
    (found,) = read(saved_json(tmp_path, export))[1].warnings()
    assert warning in found


def test_slack_mentions_become_names(tmp_path):
    (tmp_path / "help").mkdir()
    text = "<@U1> ask <@U7> in <#C1> or <#C2|sales> <!here>"
    (tmp_path / "help/2025-03-14.json").write_text(json.dumps([slack(0, "assistant", text)]))
    (tmp_path / "users.json").write_text(json.dumps([{"id": "U1", "name": "ina"}]))
    (tmp_path / "channels.json").write_text(json.dumps([{"id": "C1", "name": "help"}]))
    assert gold(tmp_path, agent="UA") == ["@ina ask @someone in #help or #sales @here"]


@pytest.mark.parametrize("column", ["Internal", "Internal Note", "Hidden"])
@pytest.mark.parametrize(
    ("no", "yes"), [("", "x"), ("", "✔️"), ("unchecked", "checked"), ("Nein", "Ja"), ("Non", "Oui")]
)
def test_a_note_is_marked_in_many_ways_and_an_unknown_mark_is_refused(tmp_path, column, no, yes):
    def table(mark):
        rows = [generic(0, r.replace("note", "agent"), t) | {column: mark if r == "note" else no} for r, t in CHAT]
        return saved_table(tmp_path, rows)

    options = {"columns": {"note": column}} if column == "Hidden" else {}
    assert read(table(yes), **options)[0] == [SPOKEN]
    with pytest.raises(UserError, match="may be an internal note"):
        read(table("✗"), **options)


@pytest.mark.parametrize(
    "mail",
    [
        "NEW\n\nOn Fri, 14 Mar 2025 at 10:01, Ina <ina@example.com> wrote:\n> My code is 4471.",
        "NEW\r\n\r\nOn Fri, 14 Mar 2025 at 10:01, Ina <\r\nina@example.com> wrote:\r\n\r\nMy code is 4471.",
        "On 14/03/2025 10:01, Ina wrote:\n> My code is 4471.\n\nNEW",
        "NEW On Fri, 14 Mar at 10:01 AM, Ina <ina@example.com> wrote: My code is 4471.",
        "NEW\n\nAm 14.03.2025 um 10:01 schrieb Ina:\n> Mein Code ist 4471.",
        "NEW\n\nIna <ina@example.com> 于2025年3月14日周五 10:01写道:\n> 4471",
        "NEW\n\nFrom: Ina\nSent: Friday\nTo: Lux\nSubject: Lamp\n\nMy code is 4471.",
        "NEW\n-----Original Message-----\nMy code is 4471.",
        "NEW\n\n> My code\n> is\n> 4471.",
        "NEW\n\n##- Please type your reply above this line -##\nMy code is 4471.",
        "##- Please type your reply above this line -##\n\nNEW",
        "NEW\n-- Reply above this line --\nMy code is 4471.",
        "NEW\nPlease type your reply above this line\nMy code is 4471.",
    ],
)
def test_an_e_mail_keeps_only_its_new_text(tmp_path, mail):
    chat = [("user", "Hi"), ("assistant", mail.replace("NEW", REPLY))]
    assert gold(saved_json(tmp_path, each(freshdesk, chat))) == [REPLY]
    assert gold(saved_json(tmp_path, {"messages": [{"role": r, "content": t} for r, t in chat]})) == [REPLY]


@pytest.mark.parametrize(
    "text",
    [
        "Your trip:\nFrom: Leeds\nTo: York\nDate: 3 May",
        "Our terms say:\n> One\n> Two\n> Three",
        "On the box someone wrote:\nfragile",
        "Open Settings\n> Account\nand sign above this line.",
        "Steps\n________________________________\nUnplug it. \n",
    ],
)
def test_text_that_only_looks_like_a_quoted_e_mail_stays(tmp_path, text):
    assert gold(saved_table(tmp_path, [generic(0, "agent", text)])) == [text]


@pytest.mark.parametrize(
    "content",
    [
        f"<think>\nStall.\n</think>\n\n{REPLY}",
        f"Stall.</think>{REPLY}",
        f"<thinking>Stall.</thinking> {REPLY}",
        f'{REPLY}\n<tool_call>{{"name": "find"}}</tool_call>',
        [{"text": "Stall.", "thought": True}, {"text": REPLY}],
        [{"type": "reasoning", "text": "Stall."}, {"type": "text", "text": REPLY}],
    ],
)
def test_thoughts_and_calls_never_reach_a_gold_reply(tmp_path, content):
    assert gold(saved_json(tmp_path, {"messages": [ASKED, {"role": "assistant", "content": content}]})) == [REPLY]
    if isinstance(content, str):
        assert gold(saved_table(tmp_path, [{"question": "Hi", "answer": content}])) == [REPLY]
        assert gold(saved_table(tmp_path, [generic(0, "agent", content)])) == [REPLY]


def test_calls_become_tool_messages_however_they_are_written(tmp_path):
    calls = [
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "York"},
        {"role": "assistant", "content": '<tool_call>\n{"name": "find"}\n</tool_call>'},
        {"role": "model", "parts": [{"functionCall": {"name": "find"}}]},
        {"role": "assistant", "content": "<think>Cut off in the middle of"},
    ]
    chat = {"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [ASKED, *calls]}
    assert [role for role, _ in read(saved_json(tmp_path, chat))[0][0]] == ["system", "user", *["tool"] * 4]


def test_swifts_loss_and_rejected_response(tmp_path):
    chat = [ASKED, {"role": "assistant", "content": "No.", "loss": False}, {"role": "assistant", "content": REPLY}]
    assert gold(saved_json(tmp_path, {"messages": chat})) == [REPLY]
    for key, options in (("rejected_response", {}), ("worse", {"columns": {"rejected": "worse"}})):
        (pair,) = dialogues(saved_json(tmp_path, {"messages": chat, key: "Go away."}), **options)
        assert [(c.text, c.measures["logged"]) for c in pair.logged] == [(REPLY, 1), ("Go away.", 0)]
    assert not dialogues(saved_json(tmp_path, {"messages": chat, "rejected": "no"}))[0].logged


def test_a_log_of_events_gives_those_that_have_text(tmp_path):
    events = [{"event": "slot", "name": "size", "value": "big"}] * 3
    events += [{"event": "user", "text": "Hi"}, {"event": "action", "name": "ask"}, {"event": "bot", "text": REPLY}]
    path = saved_json(tmp_path, {"sender_id": "c1", "events": events})
    assert gold(path, columns={"speaker": "event", "text": "text"}) == [REPLY]


@pytest.mark.parametrize(("used", "expected"), [(0, [1]), (1, [0, 1]), (None, [0, 0, 0])])
def test_suggestions_below_the_one_used_teach_nothing(tmp_path, used, expected):
    turns = [{"conversation": name, "context": [ASKED], "sent_reply": "Sent"} for name in "ab"]
    (tmp_path / "log.jsonl").write_bytes(b"".join(Event.of(["A", "B", "C"], used, turn).lines for turn in turns))
    assert [[c.measures["logged"] for c in d.logged] for d in dialogues(tmp_path / "log.jsonl")] == [expected] * 2


@pytest.mark.parametrize(
    ("export", "customer"),
    [
        (EXPORTS["zendesk"](CHAT), "71"),
        (EXPORTS["intercom"](CHAT) | {"contacts": {"contacts": [{"id": "k1"}]}}, "k1"),
        (EXPORTS["freshdesk"](CHAT), "71"),
        (EXPORTS["chatwoot"](CHAT), "3"),
        (EXPORTS["livechat"](CHAT), "c"),
        (EXPORTS["salesforce case"](CHAT) | {"ContactId": "003x"}, "003x"),
        (LAYOUTS["gorgias ticket"], "71"),
        (LAYOUTS["conversation log"], "71"),
        ({"messages": [ASKED], "metadata": {"customer_id": 5.0}}, "5"),
        ({"messages": [{"sender": {"type": "customer", "id": "k2"}, "text": "Hi"}]}, "k2"),
        ([generic(0, "user", "Hi") | {"Customer E-mail": "Ina@Example.com"}], "ina@example.com"),
        ([{"question": "Hi", "answer": "Hello", "chat": 1, "Visitor ID": "v1"}], "v1"),
        ([{"context": "Hi", "suggestion": "Hello", "used": 1, "contact_id": 8}], "8"),
        ([generic(0, "user", "Hi") | {"customer_id": "guest"}], None),
        ([{"chat": 1, "role": "user", "text": "Hi", "author": "A"}], None),
        ({"original": [["customer", "Hi"]], "convo_id": 5}, None),
    ],
    ids=range(16),
)
def test_the_customer_is_named_and_survives_convert(tmp_path, export, customer):
    (dialogue,) = dialogues(saved_json(tmp_path, export))
    assert dialogue.fields.get(CUSTOMER) == customer
    assert not any(CUSTOMER in message.extra for message in dialogue.messages)
    assert dialogues(saved_json(tmp_path, dialogue.as_dict()))[0].fields.get(CUSTOMER) == customer


def test_the_customers_column_can_be_named_and_is_not_listed_as_a_field(tmp_path):
    path = saved_table(tmp_path, [generic(0, *message) | {"Account": "k7", "customer_id": 2} for message in SPOKEN])
    assert dialogues(path, columns={"customer": "Account"})[0].fields[CUSTOMER] == "k7"
    assert CUSTOMER not in dialogues(path, columns={"customer": "none"})[0].fields
    with pytest.raises(UserError, match="no column 'Acount'"):
        read(path, columns={"customer": "Acount"})
    assert CUSTOMER in lines("convert", path)[0]["fields"]
    assert CUSTOMER not in said("inspect", path)
