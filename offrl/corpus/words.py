"""Words in any script, and the language of a chat."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import Any

import regex

from offrl.corpus.dialogue import ASSISTANT, USER, Dialogue

ENGLISH = "en"
UNKNOWN = "too short to tell"
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_PUNCTUATION = r"\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f\u0964\u0965\u060c\u061f"  # CJK, Devanagari and Arabic
_STANDS_ALONE = regex.compile(rf"[{UNSPACED}{_PUNCTUATION}]\p{{M}}*")
_WORD = regex.compile(r"\w+(?:'\w+)?")
"""Unlike in `re`, a word here keeps its vowel marks."""
_ASCII_WORD = re.compile(_WORD.pattern)
_FEWEST_BYTES = 40
DIALOGUES_FOR_A_LANGUAGE = 200


def spaced(text: str) -> str:
    """With spaces around each character of a script that is written without them."""
    return text if text.isascii() else _STANDS_ALONE.sub(r" \g<0> ", text)


def words(text: str) -> list[str]:
    text = text.casefold().replace("’", "'")
    return _ASCII_WORD.findall(text) if text.isascii() else _WORD.findall(spaced(text))


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def language_of(dialogue: Dialogue) -> str:
    """Its ISO 639 code."""
    text = " ".join(message.content[:300] for message in dialogue.messages[:20] if message.role in (USER, ASSISTANT))
    if len(text.encode()) < _FEWEST_BYTES:
        return UNKNOWN
    language, chance = _identifier().classify(text)
    return str(language) if chance > 0.5 else UNKNOWN


def main_language(dialogues: Iterable[Dialogue]) -> str:
    """The commonest among the first few. English if most are too short to tell."""
    languages = Counter(map(language_of, islice(dialogues, DIALOGUES_FOR_A_LANGUAGE)))
    commonest = languages.most_common(1)[0][0] if languages else UNKNOWN
    return ENGLISH if commonest == UNKNOWN else commonest
