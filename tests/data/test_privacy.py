"""Who counts as one customer, what is masked by default, and which words are private."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from offrl.core.config.loading import load_corpus
from offrl.core.storage.scratch import chat_scratch, remove_abandoned_scratch
from offrl.data.bank import ReplyBank
from offrl.data.guard_learning import learn_guard
from offrl.data.splits import Splitter, cleaning_of
from offrl.data.text.cleaning import Cleaning
from offrl.data.text.contacts import PERSONAL
from tests.support.commands import said
from tests.support.tiny import chat

MASKING = Cleaning(mask=PERSONAL)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Call 030 123456-78 or +49 (0)171 2345678.", "Call [phone] or [phone]."),
        ("It is 07700 900123, or (555) 123-4567", "It is [phone], or [phone]"),
        ("我的手机是13812345678，邮箱是wei@mail.example谢谢", "我的手机是[phone]，邮箱是[email]谢谢"),
        ("Card 4111.1111.1111.1111 or 4111  1111  1111  1111", "Card [card] or [card]"),
        ("Handy 017612345678, cell-4155552671,4155552672", "Handy [phone], cell-[phone],[phone]"),
        ("On my account is 415\u2013555\u20132671, since 2024-03-01", "On my account is [phone], since 2024-03-01"),
        ("on 2024-03-01 06.12.34.56.78 (9am-5pm)", "on 2024-03-01 [phone] (9am-5pm)"),
        ("4111\u20131111\u20131111\u20131111 or 'a@b.example'", "[card] or '[email]'"),
        ("Auftragsnummer 123456789, 订单编号：1234567890, orders 3348917502 and 3348917503", None),
        ("Mo-Fr 08.00 - 12.00 / 13.00 - 17.00, from 01.03.24 - 15.03.24, at 19.99 / 29.99 / 39.99", None),
        ("Order ID: 3348917502, sent 2024-03-05 10:30, for 1.200.000.000", None),
        ("Tracking 1Z999AA10123456784, see https://x.example/a/1234567890", None),
    ],
)
def test_contact_details_of_any_country_are_masked_and_other_numbers_are_not(text, masked):
    assert MASKING.text(text, "user") == (masked or text)


@pytest.mark.parametrize(
    ("text", "unsigned"),
    [
        ("See here. ^AB https://x.example/a", "See here. https://x.example/a"),
        ("It is on its way. *Sam", "It is on its way."),
    ],
)
def test_a_signature_goes_before_a_link_and_after_a_star(text, unsigned):
    assert Cleaning(signatures=True).text(text, "assistant") == unsigned


def _read(tmp_path, chats, *options):
    path = tmp_path / "train.jsonl"
    path.write_text("".join(json.dumps(chat(*texts, id=str(n)).as_dict()) + "\n" for n, texts in enumerate(chats)))
    corpus = load_corpus(str(path), options)
    return [dialogue for _, dialogue in Splitter(corpus.data, cleaning_of(corpus))]


@pytest.mark.parametrize("options", [(), ("clean.mask=[]",)])
@pytest.mark.parametrize("opening", ["Where is it?", "I am olwen@private.example"])
def test_a_returning_customer_counts_once_and_the_teams_address_stays(tmp_path, opening, options):
    returning = [(f"{opening} {n}", "Olwen, I sent it to olwen@private.example by card 4417 today.") for n in range(8)]
    others = [(f"Where is it? {n}", "Write to support@shop.example or call 0800 123 4567.") for n in range(6)]
    dialogues = _read(tmp_path, returning + others, *options)
    guard = learn_guard(dialogues)
    assert list(ReplyBank(dialogues).recurring) == [others[0][1]] == guard.for_anyone([others[0][1], returning[0][1]])
    assert not any(secret in str(guard) for secret in ("olwen", "4417"))
    assert ("olwen@" in str(dialogues)) == bool(options)


def test_the_turns_of_one_logged_conversation_count_once(tmp_path):
    context = []
    with (tmp_path / "log.jsonl").open("w") as log:
        for turn in range(4):
            context.append({"role": "user", "content": f"and {turn}?"})
            row = {"conversation": "one", "context": context, "suggestion": "Hi", "used": False}
            print(json.dumps(row | {"sent_reply": "ask quillon for it"}), file=log)
            context.append({"role": "assistant", "content": "ask quillon for it"})
    with pytest.raises(Exception, match="was sent to three customers"):
        said("draft", "approved", tmp_path / "log.jsonl")


@pytest.mark.parametrize(
    ("usual", "private", "shown", "asked"),
    [
        ("we sent it to you", "we sent it to marisol quenby", "we sent it to ____", "marisol quenby"),
        ("Wir senden das Paket an Sie", "Wir senden das Paket an Grünwald", "Wir senden das Paket an ____", "GRÜNWALD"),
        ("好的，包裹已经寄出", "好的，欧阳琳，包裹已经寄出", "好的，____，包裹已经寄出", "我是欧阳琳"),
    ],
)
def test_a_rare_word_is_shown_only_in_a_chat_that_holds_it(usual, private, shown, asked):
    guard = learn_guard([*[chat("?", usual)] * 3, *[chat("?", private)] * 2])
    assert guard.for_chat(["?"]).blanked(usual) == (usual, 0)
    assert guard.for_chat(["?"]).blanked(private) == (shown, 1)
    assert guard.for_chat([asked]).blanked(private) == (private, 0)


def test_a_killed_process_leaves_no_chats_in_the_temporary_folder():
    code = (
        "import os, pathlib; from offrl.core.storage.scratch import chat_scratch\n"
        "with chat_scratch() as d: pathlib.Path(d, 'a').touch(); print(d, flush=True); os._exit(1)"
    )
    with chat_scratch() as live:
        Path(live, "a").touch()
        abandoned = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()
        remove_abandoned_scratch()
        assert (bool(abandoned), Path(abandoned).exists(), Path(live).exists()) == (True, False, True)


@pytest.mark.parametrize(
    "chats",
    [
        [(f"It is about 33489175{n}1", "I sent it to zorblat@mail.example for you.") for n in range(6)],
        [(f"Where is it? {n}", "I sent it to zorblat.helper@mail.example for you.") for n in range(6)],
        [(f"Ring {n}171 2345678", "It is for zorblat.") for n in ("+49 ", "0", "0049 ")],
    ],
)
def test_order_numbers_and_spellings_of_a_phone_number_do_not_make_one_customer_many(tmp_path, chats):
    assert "zorblat" not in str(learn_guard(_read(tmp_path, chats)))


def test_customers_who_quote_the_teams_address_stay_apart(tmp_path):
    quoting = [(f"I wrote to support@shop.example {n}", "I will check that.") for n in range(30)]
    offered = [(f"Who? {n}", "Write to support@shop.example.") for n in range(6)]
    assert list(ReplyBank(_read(tmp_path, quoting + offered)).recurring.values()) == [30, 6]


@pytest.mark.parametrize(
    "reply",
    [
        "Send it to 12 Harbour Road, Leeds.",
        "Call 1-800-555-0199 24/7 now",
        "请拨打400-123-4567联系我们。",
        "我们支持7天退货。",
    ],
)
def test_what_agents_tell_every_customer_is_shown(tmp_path, reply):
    guard = learn_guard(_read(tmp_path, [(f"Where? {n + 20}", reply) for n in range(6)]))
    assert guard.for_anyone([reply]) == [reply]


def test_a_number_in_chinese_needs_only_its_own_support():
    guard = learn_guard([chat("?", "您的订单号是")] * 3).for_chat(["我的订单88123456还没到"])
    assert [guard.blanked(f"您的订单号是{n}")[0] for n in (88123456, 7)] == ["您的订单号是88123456", "您的订单号是____"]
