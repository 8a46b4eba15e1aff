"""Scripts without spaces or with vowel marks, and rules that read only English."""

import json
from dataclasses import replace

import pytest

from offrl.data.guard_learning import learn_guard
from offrl.data.text.cleaning import Cleaning
from offrl.data.text.words import likeness, wording_key
from offrl.evaluation.metrics.text_metrics import bleu, meteor
from offrl.evaluation.metrics.usefulness import keystrokes_saved
from tests.support.commands import said
from tests.support.tiny import chat

GERMAN = chat("Mein Paket ist noch nicht angekommen.", "Das tut mir leid. Wie lautet Ihre Bestellnummer? ^AB")


@pytest.mark.parametrize(
    "text", ["您的订单已经发货。", "ご注文は発送されました", "พัสดุของคุณถูกส่งแล้ว", "आपका पैसा मिल गया है।"]
)
def test_an_exact_match_scores_one_and_a_near_one_less(text):
    assert [bleu(text, text), meteor(text, text)] == pytest.approx([1, 1], abs=0.01)
    assert 0.3 < meteor(text[:-3], text) < 0.98
    assert 0.3 < likeness(text[:-3], text) < 1
    assert keystrokes_saved(text, text) == len(text) - 1


def test_vowel_marks_tell_replies_apart():
    assert len({wording_key(text) for text in ("वह आया", "वह आयी", "वह आये")}) == 3


def test_meteor_splits_off_every_full_stop():
    assert meteor("Thanks. One moment.", "Thanks . One moment .") == pytest.approx(1 - 0.5 / 5**3)


def test_the_guard_leaves_german_nouns_and_still_blanks_numbers():
    check = replace(learn_guard([GERMAN]), common=None).for_chat([])
    assert check.blanked("Wir senden den Wasserkocher in 3 Tagen.") == ("Wir senden den Wasserkocher in ____ Tagen.", 1)


def test_inspect_counts_languages_and_suggests_cleaning(tmp_path):
    english = chat("@shop my parcel has not arrived yet.", "I am sorry to hear that. What is the order number?")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(each.as_dict()) for each in (GERMAN, GERMAN, english)))
    shown = said("inspect", tmp_path / "a.jsonl")
    for text in ("  2 de\n  1 en\n", "read English only", "2 messages have signatures", "clean.handles=true"):
        assert text in shown


@pytest.mark.parametrize(
    ("text", "signature"),
    [("See https://example.com/f", " -Sam"), ("Glad 😊", " - Sam"), ("Done.", " ^Sam."), ("Paris - London", "")],
)
def test_a_signature_after_a_link_or_an_emoji(text, signature):
    assert Cleaning(signatures=True).text(text + signature, "assistant") == text
