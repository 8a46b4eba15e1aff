"""What recurs across the dialogues of a log. Nothing here keeps text that only one customer saw."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from offrl.corpus.dialogue import Dialogue
from offrl.suggestion.wording import plainly

LEAST_DIALOGUES = 3
_TRACKED = 500_000


def prune(counts: Counter[str]) -> None:
    """Bounds memory on a large log. What is rare so far is unlikely to end among the common."""
    if len(counts) > _TRACKED:
        kept = counts.most_common(_TRACKED // 4)
        counts.clear()
        counts.update(dict(kept))


def recurring_replies(dialogues: Iterable[Dialogue]) -> dict[str, int]:
    """Each in its commonest spelling, with the number of dialogues that hold it, commonest first."""
    counts = Counter[str]()
    spellings = Counter[str]()
    for dialogue in dialogues:
        replies = [" ".join(dialogue.messages[turn].content.split()) for turn in dialogue.agent_turns]
        counts.update(dict.fromkeys(map(plainly, replies), 1))
        spellings.update(replies)
        prune(counts)
        prune(spellings)
    spelt: dict[str, list[str]] = defaultdict(list)
    for text, _ in spellings.most_common():
        spelt[plainly(text)].append(text)
    return {
        spelt[plain][0]: count for plain, count in counts.most_common() if count >= LEAST_DIALOGUES and plain in spelt
    }
