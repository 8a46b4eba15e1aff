import pytest

from offrl.data.bank import ReplyBank
from offrl.data.guard_learning import learn_guard
from offrl.data.synthetic import synthetic_dialogues
from offrl.data.text.guard import Guard, phrases
from offrl.evaluation.metrics.usefulness import keystrokes_saved
from tests.support.tiny import chat

CHAT = ["I'm maria lopez, order 88120-4, 12 Elm Street. I paid $1,200.00 seven days ago. maria@mail.org"]
ORDINARY = frozenset(["please", "okay", "sure", "you", "thanks", "again", "course", "right", "one", "moment", "gold"])
GUARD = Guard(["within 30 days", "help.example.com/returns"], ORDINARY)


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ("Your refund is $40.", "Your refund is ____."),
        ("It was $120, on 03/04/2021 at 9:30.", "It was ____, on ____ at ____."),
        ("Order 88120-5 or 88121?", "Order ____ or ____?"),
        ("It takes five days.", "It takes ____ days."),
        ("Send it to 14 Elm Street.", "Send it to ____."),
        ("See https://x.io/a?b=1, www.shop.com or shop.net.", "See ____, ____ or ____."),
        ("Is it maria@mail.com?", "Is it ____?"),
        ("Use the code SAVE20 or FREESHIP.", "Use the code ____ or ____."),
        ("Reference number is : QWHXTRLP.", "Reference number is : ____."),
        ("Thank you, David Chen!", "Thank you, ____!"),
        ("I wrote to [email] about ____.", "I wrote to ____ about ____."),
        ("thanks david", "thanks ____"),
        ("David, is that right?", "____, is that right?"),
        ("Of course, Ms Chen.", "Of course, Ms ____."),
        ("Return it within 300 days, or in 30 days.", "Return it within ____ days, or in ____ days."),
    ],
)
def test_a_fact_that_nothing_supports_becomes_a_blank(reply, shown):
    assert GUARD.for_chat(CHAT).blanked(reply) == (shown, shown.count("____"))


@pytest.mark.parametrize(
    "reply",
    [
        "Thank you, Maria. Is Maria's order 88120-4, Ms. Lopez?",
        "You paid 1200 dollars 7 days ago, at 12 elm street, as Maria@mail.org.",
        "Return it WITHIN  30 days, via help.example.com/returns.",
        "Okay, one moment, please. I'll check that I have your Gold ID.",
        "Thanks again!",
        "When was the code issued?",
    ],
)
def test_what_the_chat_or_the_allow_list_holds_is_kept(reply):
    assert GUARD.for_chat(CHAT).blanked(reply) == (reply, 0)


def test_what_the_agent_typed_is_never_blanked():
    assert GUARD.for_chat([]).blanked("Refund: $45 or $9", len("Refund: $4")) == ("Refund: $4____ or ____", 2)


def test_policy_recurs_across_dialogues_and_one_customers_facts_do_not():
    names = ["Ann", "Bob", "Cy"]
    logs = [
        chat(f"I am {names[n % 3]}", f"Okay, {names[n % 3]}, we send ${n}1 back within 30 days.", "How?", "By FedEx.")
        for n in range(12)
    ]
    guard = learn_guard([*logs, chat("hi", "Only 7 left. " * 9)])
    assert guard.allowed == ["within 30 days"]
    assert (
        guard.for_chat([]).blanked("Okay, Bob, $21 by FedEx within 30 days.")[0]
        == "Okay, ____, ____ by FedEx within 30 days."
    )
    assert ReplyBank(logs).recurring == {"By FedEx.": 12}
    assert all("{" not in text for text in ReplyBank(synthetic_dialogues(50)).recurring)


def test_a_name_that_agents_read_from_the_ticket_is_not_an_ordinary_word():
    logs = [
        chat("It broke", f"Hi {name}, I am Sam. Dear Customer, thanks again.", "And?", "Okay, FedEx.", "Hm", "By FedEx")
        if number % 4 == 0
        else chat("It broke", f"Thanks {name}, FedEx has it.")
        for number, name in enumerate(["Mei", "Tom", "Eva"] * 4)
    ]
    check = learn_guard(logs).for_chat([])
    assert check.blanked("Thanks Mei, I am Sam. Dear Customer, FedEx has it.") == (
        "Thanks ____, I am Sam. Dear Customer, FedEx has it.",
        1,
    )


def test_a_listed_phrase_is_text_and_matches_whole_words():
    blocked = phrases(["c++ (beta", "ass", ".*"])
    assert [bool(blocked.search(text)) for text in ("Try C++  (beta)", "Let me assist", "ASS!", "")] == [1, 0, 1, 0]


def test_keystrokes_saved_count_the_click_and_the_edits():
    assert keystrokes_saved("Have a nice day", "Have a nice day") == 15 - 1
    assert keystrokes_saved("Have a nice day", "Have a great day") == 16 - 1 - 1 - 6
    assert keystrokes_saved("Goodbye", "No") == 0


@pytest.mark.parametrize(
    ("said", "reply", "shown"),
    [
        ("It is due on Monday", "It comes tomorrow, not Monday.", "It comes ____, not Monday."),
        ("Hello", "It takes one week. How can I help today?", "It takes ____ week. How can I help today?"),
        ("I paid $40", "That is 40% off, or 40 dollars.", "That is ____ off, or 40 dollars."),
        ("It took 3 days", "It takes 3 weeks.", "It takes ____ weeks."),
        ("I ordered 25", "You ordered twenty-five, for $25.", "You ordered twenty-five, for $25."),
    ],
)
def test_dates_durations_and_units_are_facts(said, reply, shown):
    assert GUARD.for_chat([said]).blanked(reply)[0] == shown


@pytest.mark.parametrize(
    ("phrase", "reply"),
    [
        ("can't refund", "We can’t refund it"),
        ("can’t refund", "We CAN'T refund it"),
        ("d\u00e9sol\u00e9", "Je suis de\u0301sole\u0301."),
        ("de\u0301sole\u0301", "Je suis d\u00e9sol\u00e9."),
        ("退款", "我们可以为您退款的。"),
        ("VIP", "您是VIP客户"),
        ("返金", "すぐに返金します"),
    ],
)
def test_a_blocked_phrase_is_found_in_any_spelling_and_script(phrase, reply):
    assert Guard(blocked=[phrase]).blocks(reply)
