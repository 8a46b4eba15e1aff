"""What offrl understood of a corpus, for a person to check before any compute is spent."""

import json
from collections import Counter, defaultdict
from itertools import accumulate

from offrl.core.config.parts import Corpus
from offrl.core.errors import UserError
from offrl.data.dialogue import ASSISTANT, CUSTOMER, SPLITS, USER, Dialogue
from offrl.data.reading import describe
from offrl.data.splits import Splitter, cleaning_of
from offrl.data.text.cleaning import Cleaning
from offrl.data.text.contacts import PERSONAL, personal_data
from offrl.data.text.words import ENGLISH, UNKNOWN, language_of, spaced
from offrl.evaluation.metrics.health import english_only
from offrl.pipeline.settings import prompt_format_of

_COMMONEST = 10
TRACKED_REPLIES = 500_000
_SAMPLE_CHARACTERS = 1500
_FIELDS = 100
_IDENTIFIED = 5000
"""Dialogues whose language is looked for."""
_CLEANINGS = {"handles": Cleaning(handles=True), "signatures": Cleaning(signatures=True)}
_KINDS = {"email": "e-mail addresses", "card": "card numbers", "phone": "phone numbers"}


def quoted(text: str, limit: int) -> str:
    """Control characters in a chat must not reach the terminal."""
    shown = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text[:limit])
    return shown + "…" * (len(text) > limit)


def spread(lengths: Counter[int]) -> str:
    values = sorted(lengths)
    reached = list(zip(values, accumulate(lengths[value] for value in values), strict=True))
    median, high = (next(v for v, count in reached if count >= share * lengths.total()) for share in (0.5, 0.95))
    return f"median {median:,}, 95th percentile {high:,}, most {values[-1]:,}"


class _Tally:
    def __init__(self, region: str | None) -> None:
        self._region = region
        self.splits: Counter[tuple[str, str]] = Counter()
        self.lengths: dict[str, Counter[int]] = defaultdict(Counter)
        self.replies: Counter[str] = Counter()
        self.masked: Counter[str] = Counter()
        self.personal: Counter[str] = Counter()
        self.cleanable: Counter[str] = Counter()
        self.languages: Counter[str] = Counter()
        self.fields: Counter[str] = Counter()
        self.sample: Dialogue | None = None

    def add(self, split: str, dialogue: Dialogue) -> None:
        turns = dialogue.agent_turns
        self.splits.update({(split, "dialogues"): 1, (split, "turns"): len(turns), ("", "silent"): not turns})
        self.lengths["messages in a dialogue"][len(dialogue.messages)] += 1
        self.fields.update(name for name in dialogue.fields if name in self.fields or len(self.fields) < _FIELDS)
        if self.languages.total() < _IDENTIFIED:
            self.languages[language_of(dialogue)] += 1
        if self.sample is None or (turns and not self.sample.agent_turns):
            self.sample = dialogue
        for message in (message for message in dialogue.messages if not message.repeated):
            if speaker := {USER: "a customer's", ASSISTANT: "an agent's"}.get(message.role):
                self.lengths[f"words in {speaker} message"][len(spaced(message.content).split())] += 1
                for option, cleaning in _CLEANINGS.items():
                    self.cleanable[option] += cleaning.text(message.content, message.role) != message.content
            self.masked.update(kind for kind in PERSONAL for _ in range(message.content.count(f"[{kind}]")))
            self.personal.update(kind for kind in PERSONAL for _ in personal_data(kind, message.content, self._region))
        self.replies.update(dialogue.messages[turn].content.strip() for turn in turns)
        if len(self.replies) > TRACKED_REPLIES:  # the rare ones cannot become the commonest
            self.replies = Counter(dict(self.replies.most_common(TRACKED_REPLIES // 10)))


def inspect_corpus(corpus: Corpus) -> str:
    splitter = Splitter(corpus.data, cleaning_of(corpus))
    tally = _Tally(corpus.clean.region)
    for split, dialogue in splitter:
        tally.add(split, dialogue)
    counts = splitter.reader.counts
    if tally.sample is None:
        raise UserError(f"{splitter.place} holds no dialogues (read: {describe(counts)}).")
    counts["dialogues with no agent turn, which a job skips"] = tally.splits["", "silent"]
    kept = ("dialogues", "messages", "agent turns", "logged suggestions")
    found = [f"{count:,} {_KINDS[kind]} are masked" for kind, count in tally.masked.items()]
    for kind, count in tally.personal.items():
        advice = "are your team's own, and stay" if kind in corpus.clean.mask else f"stay, as clean.mask lacks {kind}"
        found.append(f"{count:,} {_KINDS[kind]} {advice}")
    reader = splitter.reader
    warnings = reader.warnings()
    language = tally.languages.most_common(1)[0][0]
    if language not in (ENGLISH, UNKNOWN):
        warnings.append(english_only(language))
    sections = {
        "Read": [f"{count:,} file(s) as {layout}" for layout, count in splitter.reader.layouts.items()]
        + [describe(Counter({name: counts[name] for name in kept}))]
        + [f"{count:,} {remark}" for remark, count in reader.remarks.items()],
        "Warnings": [quoted(warning, 500) for warning in warnings],
        "Dropped": [f"{count:,} {name}" for name, count in counts.items() if count and name not in kept],
        "Fields of each conversation, which are kept but not trained on": [
            f"{quoted(name, 60)}, in {count:,}" for name, count in tally.fields.items() if name != CUSTOMER
        ],
        "Unused columns and keys": [quoted(name, 60) for name in reader.unused],
        f"Languages of {tally.languages.total():,} dialogues": [
            f"{n:,} {name}" for name, n in tally.languages.most_common()
        ],
        "Splits": [
            f"{s}: {tally.splits[s, 'dialogues']:,} dialogues, {tally.splits[s, 'turns']:,} agent turns" for s in SPLITS
        ],
        "Duplicates": [f"{splitter.duplicates:,} dialogues repeat an earlier one"]
        + [f"{count:,} are in both {pair}" for pair, count in splitter.overlap.items()],
        "Lengths": [f"{name}: {spread(lengths)}" for name, lengths in tally.lengths.items()],
        "Commonest replies": [f"{n:>6,}  {quoted(text, 100)}" for text, n in tally.replies.most_common(_COMMONEST)],
        "Suggested cleaning": [
            f"{count:,} messages have {option}; remove them with clean.{option}=true"
            for option, count in tally.cleanable.items()
            if count
        ],
        "Personal data (names and postal addresses are not looked for)": found,
        f"Dialogue {quoted(tally.sample.id, 60)} as the model will see it": [
            quoted(prompt_format_of(corpus).spelled(tally.sample.messages), _SAMPLE_CHARACTERS)
        ],
    }
    return as_sections(sections)


def as_sections(sections: dict[str, list[str]]) -> str:
    return "\n\n".join("\n  ".join([title, *(lines or ["none"])]) for title, lines in sections.items())
