import random

import pytest
from transformers import AutoTokenizer

from offrl.core.config.selection import STRATEGIES
from offrl.data.dialogue import Message
from offrl.models.tokens.pairs import PairRenderer
from offrl.models.tokens.truncation import Strategy, concerning

CONTEXT = tuple(range(1, 11))


def span(first, last):
    return tuple(range(first, last + 1))


@pytest.mark.parametrize(
    ("changes", "response", "windows", "kept"),
    [
        ({"kind": "head_only"}, 3, [span(1, 5)], 3),
        ({"kind": "longest_first"}, 3, [span(1, 5)], 3),
        ({"kind": "longest_first", "drop": "oldest"}, 3, [span(6, 10)], 3),
        ({}, 3, [span(6, 10)], 3),
        ({"kind": "hybrid", "head": 2}, 3, [(1, 2, 8, 9, 10)], 3),
        ({}, 6, [span(6, 10)], 3),
        ({"kind": "longest_first"}, 6, [span(1, 4)], 4),
        ({"kind": "longest_first", "length": 10}, 6, [span(1, 4)], 3),
        ({"kind": "hierarchical"}, 3, [span(6, 10), span(1, 5)], 3),
        ({"kind": "combined"}, 3, [span(6, 10), span(1, 5)], 3),
        ({"kind": "strides"}, 3, [span(6, 10), span(4, 8), span(2, 6), span(1, 4)], 3),
        ({"kind": "strides", "windows": 2}, 3, [span(6, 10), span(4, 8)], 3),
    ],
)
def test_the_specified_cuts(changes, response, windows, kept):
    strategy = Strategy(**{"length": 11, "response": 3} | changes)
    assert strategy.fit(CONTEXT, span(1, response)) == (windows, span(1, kept))


def test_longest_first_equals_dropping_one_token_at_a_time():
    draw = random.Random(0)
    for _ in range(300):
        length, sizes = draw.randrange(8, 30), [draw.randrange(1, 40), draw.randrange(1, 40)]
        (context,), response = Strategy(length, "longest_first").fit(span(1, sizes[0]), span(1, sizes[1]))
        while sum(sizes) > length - 3:
            sizes[sizes[1] >= sizes[0]] -= 1
        assert [len(context), len(response)] == sizes


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_no_strategy_passes_the_limit_or_loses_the_response(tiny_cross_encoder, family):
    tokenizer, draw = AutoTokenizer.from_pretrained(tiny_cross_encoder(family)), random.Random(0)
    renderer = PairRenderer(tokenizer)
    for _ in range(600):
        strategy = Strategy(draw.randrange(8, 60), draw.choice(STRATEGIES), draw.choice([None, 1, 99]))
        extras = ({"author": draw.choice("abc"), "addressee": draw.choice("abc")} for _ in range(draw.randrange(1, 9)))
        messages = [Message("user", "item broken " * draw.randrange(1, 9), extra) for extra in extras]
        text = "refund sent " * draw.randrange(1, 30)
        whole = tokenizer(text, add_special_tokens=False).input_ids
        (pair,) = renderer.pairs(strategy, messages, len(messages) - 1, [text])
        assert 1 <= len(pair.windows) <= strategy.windows
        for ids, start in pair.windows:
            response = [token for token in ids[start:] if token != tokenizer.sep_token_id]
            assert len(ids) <= strategy.length
            assert len(response) >= min(len(whole), strategy.length // 4)
            assert response == whole[: len(response)]
            assert pair.cut == (response != whole)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_pair_that_fits_is_the_tokenizers_own_and_text_stays_text(tiny_cross_encoder, family):
    tokenizer = AutoTokenizer.from_pretrained(tiny_cross_encoder(family))
    separator, render = tokenizer.sep_token, PairRenderer(tokenizer).pairs
    chat = [Message("user", "item broken"), Message("tool", "unseen"), Message("assistant", "please wait")]
    ((ids, start),) = render(Strategy(64), chat, 3, ["refund sent"])[0].windows
    expected = tokenizer(f"item broken{separator}please wait", "refund sent", return_token_type_ids=True)
    assert list(ids) == expected.input_ids
    assert family != "bert" or start == expected.token_type_ids.index(1)
    ((typed, _),) = render(Strategy(64), chat, 3, [f"a {separator} b"])[0].windows
    assert typed.count(tokenizer.sep_token_id) == ids.count(tokenizer.sep_token_id)


def test_speaker_aware_keeps_the_responders_thread(tiny_cross_encoder):
    said = [("A", "B", "parcel late"), ("C", "D", "item broken"), ("B", "A", "please wait"), ("D", "C", "go away")]
    chat = [Message("user", text, {"author": by, "addressee": to}) for by, to, text in said]
    assert concerning(chat, "A") == [chat[0], chat[2]]
    assert concerning(chat, "E") == chat
    tokenizer = AutoTokenizer.from_pretrained(tiny_cross_encoder())

    def seen(author, length):
        messages = [*chat, Message("assistant", "", {"author": author})]
        (pair,) = PairRenderer(tokenizer).pairs(Strategy(length, "speaker_aware"), messages, 4, ["refund"])
        return tokenizer.decode(pair.windows[0][0], skip_special_tokens=True)

    assert seen("A", 12) == "parcel late please wait refund"
    assert seen("C", 8) == "broken go away refund"
    assert seen("A", 64) == "parcel late item broken please wait go away refund"
