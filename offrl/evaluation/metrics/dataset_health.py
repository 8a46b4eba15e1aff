"""What a dataset's replies are like, while they are being written."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from offrl.data.bank import LEAST_CUSTOMERS
from offrl.data.dialogue import Example
from offrl.data.scrubbing import scrubbed, terms_in
from offrl.data.text.guard import Guard
from offrl.rewards.rule import named_scores

_FEWEST_REPLIES = 40
"""Before unusable ones can stop a job."""
_MANY = 0.2
_SAMPLE_CHARACTERS = 200
_REMEDIES = {
    "cut off": "Raise context.max_new_tokens, or ask for shorter replies with `system`, in a new folder.",
    "empty": "Try another model or `system` prompt, in a new folder.",
    "refused": "The server's own log may say why.",
}


@dataclass
class Glance:
    """Sums over some shards, and one of their replies."""

    replies: int = 0
    """With one for each turn that was refused."""
    unusable: Counter[str] = field(default_factory=Counter)
    sums: dict[str, float] = field(default_factory=dict)
    scored: Counter[str] = field(default_factory=Counter)
    sample: str = ""

    def add(self, other: "Glance") -> None:
        self.replies += other.replies
        self.unusable += other.unusable
        self.scored += other.scored
        self.sums |= {name: self.sums.get(name, 0) + total for name, total in other.sums.items()}
        self.sample = other.sample or self.sample

    def summary(self) -> str:
        shares = [f"{self.unusable[kind] / self.replies:.0%} {kind}" for kind in _REMEDIES]
        means = [f"{name} {total / self.scored[name]:.3f}" for name, total in self.sums.items()]
        return f"{self.replies:,} replies: {', '.join(shares + means)}. One of them: {self.sample!r}"

    def _commonest_fault(self) -> str:
        kind, count = self.unusable.most_common(1)[0]
        return f"{count:,} of {self.replies:,} replies are {kind}. {_REMEDIES[kind]}"

    def warning(self) -> str | None:
        return self._commonest_fault() if self.unusable.total() > _MANY * self.replies else None

    def reason_to_stop(self, most_share: float) -> str | None:
        is_hopeless = self.replies >= _FEWEST_REPLIES and self.unusable.total() > most_share * self.replies
        return self._commonest_fault() if is_hopeless else None


def _for_logs(text: str, examples: Sequence[Example], guard: Guard | None) -> str:
    """Blanks the words that may be a customer's own, since logs are kept where chats are not."""
    if guard and guard.common is not None:
        return scrubbed(text, terms_in([text]) - guard.common)
    chats = ([*(m.content for m in e.dialogue.messages), *e.dialogue.grounding.texts] for e in examples)
    by_customer: dict[str, set[str]] = {}
    for example, chat in zip(examples, chats, strict=True):
        by_customer.setdefault(example.dialogue.customer or example.dialogue.key, set()).update(terms_in(chat))
    counts = {term: sum(term in used for used in by_customer.values()) for term in terms_in([text])}
    return scrubbed(text, {term for term, count in counts.items() if 0 < count < LEAST_CUSTOMERS})


def glance_at(examples: Sequence[Example], guard: Guard | None) -> Glance:
    turns = [turn for example in examples for turn in example.generated()]
    replies = [candidate for turn in turns for candidate in turn]
    glance = Glance(len(replies) + turns.count([]), +Counter(refused=turns.count([])))
    for reply in replies:
        if reply.cut_off or not reply.text.strip():
            glance.unusable["cut off" if reply.cut_off else "empty"] += 1
        for name, value in named_scores(reply).items():
            glance.sums[name] = glance.sums.get(name, 0) + value
            glance.scored[name] += 1
    if replies:
        glance.sample = _for_logs(replies[len(replies) // 2].text, examples, guard)[:_SAMPLE_CHARACTERS]
    return glance
