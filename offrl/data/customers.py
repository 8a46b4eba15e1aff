"""Tells which chats are one customer's, and which contact details are the team's own."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from offrl.core.storage.stage import fingerprint
from offrl.data.dialogue import ASSISTANT, CUSTOMER, Dialogue
from offrl.data.text.contacts import contact_key, contacts_in, is_business_contact

_MOST_PSEUDONYMS = 16
_LEAST_CHATS = 5
_LEAST_KNOWN_CUSTOMERS = 3
_CHATS_BEYOND_DOUBT = 15
"""Agents give one customer's own address to that customer, unasked, in fewer chats than this."""


@dataclass(frozen=True)
class Identity:
    """What one chat shows of who its customer is. It is read before masking, and never stored."""

    conversation: str | None
    named: str | None
    """The export's name for the customer."""
    given: tuple[str, ...]
    """The contact details that the customer, a tool or a field gave first."""
    offered: tuple[str, ...]
    """Those that an agent gave first."""

    @classmethod
    def of(cls, dialogue: Dialogue) -> "Identity":
        by_agent: dict[str, bool] = {}
        for message in dialogue.messages:
            for contact in contacts_in(message.content):
                by_agent.setdefault(contact, message.role == ASSISTANT)
        named = dialogue.fields.get(CUSTOMER)
        return cls(
            dialogue.conversation if dialogue.messages else None,
            str(named).casefold() if named else None,
            tuple(contact for contact, is_offered in by_agent.items() if not is_offered),
            tuple(contact for contact, is_offered in by_agent.items() if is_offered),
        )

    def known_as(self, apart_from: Collection[str] = ()) -> str | None:
        """The export's name for the customer, or else their own e-mail address. A number may be an order's."""
        own = (each for each in self.given if "@" in each and each not in apart_from and not is_business_contact(each))
        return self.named or next(own, None)

    def pseudonym(self, team: Collection[str]) -> str | None:
        """`team` are the team's own contact details."""
        return self.marked(set(map(contact_key, team)))

    def marked(self, apart_from: Collection[str]) -> str | None:
        """A mark for masked chats. It is too short to be traced back, and a clash only counts two customers as one."""
        if self.named and re.fullmatch(r"~\w{5}( ~\w{5})*", self.named):
            return self.named
        name = self.known_as(apart_from)
        return name and f"~{fingerprint(name)[:5]}"


class Customers:
    """Joins the chats that share a conversation, a customer's name, or a contact detail that is not the team's."""

    def __init__(self, identities: list[Identity]) -> None:
        names = Counter(each.named for each in identities)
        if len(identities) >= _CHATS_BEYOND_DOUBT:  # a name on nearly every chat, such as "visitor", is nobody's
            identities = [replace(e, named=None) if names[e.named] > 0.9 * len(identities) else e for e in identities]
        self.team_contacts = _team_contacts(identities)
        self._first = list(range(len(identities)))
        known: dict[str, set[str | None]] = defaultdict(set)
        for each in identities:
            for contact in (*each.given, *each.offered):
                known[contact].add(each.known_as([contact]))
        # Many customers may quote one address, such as a carrier's.
        public = self.team_contacts | {c for c, names in known.items() if len(names - {None}) >= _LEAST_CHATS}
        pseudonyms = [(each.marked(public) or "").split() for each in identities]
        holders: dict[tuple[str, str], int] = {}
        for index, each in enumerate(identities):
            marks = [("contact", c) for c in (*each.given, *each.offered) if c not in public]
            marks += [("chat", each.conversation)] if each.conversation else []
            marks += [("name", name) for name in pseudonyms[index]]
            for mark in marks:
                earlier, own = sorted([self._root(holders.setdefault(mark, index)), self._root(index)])
                self._first[own] = earlier
        self._sizes = Counter(map(self._root, range(len(identities))))
        self._pseudonyms: dict[int, set[str]] = defaultdict(set)
        for index, theirs in enumerate(pseudonyms):
            if theirs:
                self._pseudonyms[self._root(index)].update(theirs)

    def _root(self, index: int) -> int:
        while self._first[index] != index:
            self._first[index] = self._first[self._first[index]]
            index = self._first[index]
        return index

    def of(self, index: int) -> str | None:
        """This chat's customer: their pseudonyms, by which a later job knows them again; or else a number.

        None if they have neither a name nor another chat.
        """
        root = self._root(index)
        if root in self._pseudonyms:
            return " ".join(sorted(self._pseudonyms[root])[:_MOST_PSEUDONYMS])
        return str(root) if self._sizes[root] > 1 else None


def _team_contacts(identities: list[Identity]) -> set[str]:
    """The details that agents offer to many customers, rather than to one who returns."""
    offers: dict[str, dict[str | int, Identity]] = defaultdict(dict)
    given = Counter(contact for each in identities for contact in each.given)
    for index, each in enumerate(identities):
        for contact in each.offered:
            offers[contact][each.conversation or index] = each

    def is_the_teams(contact: str, chats: list[Identity]) -> bool:
        known = [name for each in chats if (name := each.known_as([contact]))]
        if len(chats) >= _LEAST_CHATS and len(set(known)) >= _LEAST_KNOWN_CUSTOMERS:
            return True
        unknown = len(chats) - len(known)
        if is_business_contact(contact):
            return unknown >= _LEAST_CHATS
        return unknown >= max(_CHATS_BEYOND_DOUBT, given[contact])

    return {contact for contact, chats in offers.items() if is_the_teams(contact, list(chats.values()))}
