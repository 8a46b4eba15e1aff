"""Takes a chat's words out of text that may quote it, such as another chat's suggestions or an error."""

import re
from collections.abc import Iterable

from offrl.data.dialogue import BLANK
from offrl.data.text.words import without_words, words_in

_NUMBER = re.compile(r"\d{3,}")


def terms_in(texts: Iterable[str]) -> set[str]:
    """The words and the longer numbers of some texts."""
    text = "\n".join(texts)
    return words_in(text).union(_NUMBER.findall(text))


def scrubbed(text: str, private: set[str]) -> str:
    without_numbers = _NUMBER.sub(lambda number: BLANK if number[0] in private else number[0], text)
    return without_words(without_numbers, private, BLANK)
