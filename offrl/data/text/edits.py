"""How much of a suggestion an agent's reply kept."""

from difflib import SequenceMatcher

from offrl.data.dialogue import BLANK
from offrl.data.text.words import words

_MOST_WORDS = 1000
"""Of each text. Matching takes time in the square of their length."""


def _words(text: str) -> list[str]:
    return (words(text.replace(BLANK, " ")) or text.split())[:_MOST_WORDS]


def kept_words(suggestion: str, sent: str) -> list[str]:
    """The suggestion's words that were sent, in their order."""
    offered = _words(suggestion)
    blocks = SequenceMatcher(None, offered, _words(sent), autojunk=False).get_matching_blocks()
    return [word for start, _, size in blocks for word in offered[start : start + size]]


def keeps_most_of(suggestion: str, sent: str) -> bool:
    return 2 * len(kept_words(suggestion, sent)) > len(_words(suggestion))


def source_of(sent: str, shown: list[str]) -> int | None:
    """The suggestion that a reply most likely came from, if each is most of the other."""
    if sent in shown:
        return shown.index(sent)
    near = [index for index, text in enumerate(shown) if keeps_most_of(text, sent) and keeps_most_of(sent, text)]
    return max(near, key=lambda index: len(kept_words(shown[index], sent)), default=None)
