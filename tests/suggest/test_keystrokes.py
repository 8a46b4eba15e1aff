from offrl.data.dialogue import Example
from offrl.evaluation.metrics.keystrokes import NgramCompleter, Typist
from offrl.suggest.completing import Offer, best_offer
from tests.support.tiny import chat


def test_an_offer_is_taken_only_if_it_is_exactly_right_and_costs_a_key():
    typist = Typist.of("Thank  you")
    for text in ("thank", "hank you!", "ank", None, "you"):
        typist.press(text and Offer(text, 1.0))
    assert typist.is_done
    assert typist.result(1).measures == {"characters": 9, "keys_saved": 4, "offers": 4, "offers_taken": 2}


def test_the_offer_is_the_sure_one_that_saves_most():
    offers = [Offer("k", 1.0), Offer("k you", 0.9), Offer("k you for that", 0.3), Offer("k you for that, sir", 0.1)]
    assert best_offer(offers, 0.2).text == "k you"
    assert best_offer(offers, 0.95) is None


def test_ngrams_finish_what_they_have_seen_in_any_script_and_type_the_rest():
    seen = ["How can I help you?", "How can I help you?", "谢谢您的耐心等待"]
    completer = NgramCompleter(Example(chat("hi", text)) for text in seen * 5)
    found = completer([Example(chat("hi", text)) for text in (seen[0], seen[2], "zq", "")])
    assert [each.candidates[1].measures["keys_saved"] for each in found] == [18, 6, 0, 0]
