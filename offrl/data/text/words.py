"""Normalises text, splits it into words in any script, and tells the language of a chat."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache, lru_cache
from itertools import islice, pairwise
from typing import Any

import regex

from offrl.data.dialogue import ASSISTANT, USER, Dialogue

ENGLISH = "en"
UNKNOWN = "too short to tell"
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
SPACED_LETTER = rf"[\w--[{UNSPACED}]]"
_PUNCTUATION = r"\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f\u0964\u0965\u060c\u061f"  # CJK, Devanagari and Arabic
_STANDS_ALONE = regex.compile(rf"[{UNSPACED}{_PUNCTUATION}]\p{{M}}*")
_WORD = regex.compile(r"\w+(?:'\w+)?")
"""Unlike in `re`, a word here keeps its vowel marks."""
_ASCII_WORD = re.compile(_WORD.pattern)
_LETTERS = regex.compile(rf"(?V1)([{UNSPACED}ー]+)|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+")
_FEWEST_BYTES = 40
DIALOGUES_FOR_A_LANGUAGE = 200


def spaced(text: str) -> str:
    """Puts spaces around each character of a script that is written without them."""
    return text if text.isascii() else _STANDS_ALONE.sub(r" \g<0> ", text)


def folded(text: str) -> str:
    """One spelling for texts that differ in letter case, spacing, apostrophes or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())


_folded_word = lru_cache(1 << 16)(folded)


def words(text: str) -> list[str]:
    text = folded(text)
    return _ASCII_WORD.findall(text) if text.isascii() else _WORD.findall(spaced(text))


@lru_cache(1 << 14)
def wording_key(text: str) -> str:
    """One key for replies that differ only in letter case, spacing or punctuation."""
    return " ".join(words(text)) or text.strip()


def pieces(text: str) -> frozenset[str]:
    """The words and word pairs of `text`."""
    found = words(text) or [text.strip()]
    return frozenset([*found, *map(" ".join, pairwise(found))])


_remembered = lru_cache(8192)(pieces)


def likeness(one: str, other: str) -> float:
    """The Dice overlap of their words and word pairs, from 0 to 1."""
    first = _remembered(one)
    second = _remembered(other)
    return 2 * len(first & second) / (len(first) + len(second))


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def language_of(dialogue: Dialogue) -> str:
    """The ISO 639 code of a dialogue's language."""
    text = " ".join(message.content[:300] for message in dialogue.messages[:20] if message.role in (USER, ASSISTANT))
    if len(text.encode()) < _FEWEST_BYTES:
        return UNKNOWN
    language, chance = _identifier().classify(text)
    return str(language) if chance > 0.5 else UNKNOWN


def main_language(dialogues: Iterable[Dialogue]) -> str:
    """The commonest language of the first few dialogues, or English if most are too short to tell."""
    languages = Counter(map(language_of, islice(dialogues, DIALOGUES_FOR_A_LANGUAGE)))
    commonest = languages.most_common(1)[0][0] if languages else UNKNOWN
    return ENGLISH if commonest == UNKNOWN else commonest


def vocabulary_in(text: str) -> Iterator[tuple[str, int, int]]:
    """Each word of letters, folded, with its span. A script without spaces gives overlapping character pairs."""
    for match in _LETTERS.finditer(text):
        start, end = match.span()
        if match[1] and end - start > 1:
            yield from ((folded(text[place : place + 2]), place, place + 2) for place in range(start, end - 1))
        else:
            yield _folded_word(match[0]), start, end


def words_in(text: str) -> set[str]:
    return {word for word, _, _ in vocabulary_in(text)}


def without_words(text: str, unwanted: Collection[str], blank: str) -> str:
    """The text with `blank` in place of each of these words."""
    parts = []
    kept_from = 0
    for word, start, end in vocabulary_in(text):
        if word in unwanted:
            parts += [text[kept_from:start], blank] if start >= kept_from else []
            kept_from = end
    return "".join([*parts, text[kept_from:]])
