"""What a server hands out and trusts again later: agents' passes, and the ids of its answers.

Both are signed with the server's token and hold all their own facts, so any replica can read them after any restart.
"""

import hashlib
import time
from dataclasses import asdict, dataclass
from typing import Any

from itsdangerous import BadData, URLSafeSerializer

from offrl.core.storage.stage import FORMAT
from offrl.data.text.edits import keeps_most_of, source_of


@dataclass(frozen=True)
class Pass:
    """Lets a page ask for suggestions and send feedback, and nothing else."""

    agent: str | None
    """None leaves it to each request."""
    until: float


@dataclass(frozen=True)
class Receipt:
    """All that the log needs to know of one answer. Its text is cleaned as the log's is."""

    turn: dict[str, Any]
    shown: list[str]
    lists: list[dict[str, Any]]
    before_typing: list[str] | None = None
    """For a list that continues typed text: what the turn had shown until then."""

    def taken(self, picked: int | None, sent: str | None, is_stated: bool) -> int | None:
        """A pick counts if most of it was sent. Unless the client `is_stated` about picks, the reply decides."""
        if sent is None:
            return picked
        if not is_stated:
            return source_of(sent, self.shown)
        return picked if picked is not None and keeps_most_of(self.shown[picked], sent) else None

    def as_logged(self, taken: int | None) -> tuple[list[str], int | None]:
        """Of a list that continues typed text, only a reply that was taken: the rest may hold half of a secret."""
        if self.before_typing is None:
            return self.shown, taken
        if taken is None:
            return self.before_typing, None
        shown = list(dict.fromkeys([*self.before_typing, self.shown[taken]]))
        return shown, shown.index(self.shown[taken])


class Signer:
    """Writes and reads passes and receipts."""

    def __init__(self, token: str | None) -> None:
        # Without a token the server answers only its own machine, where anyone may send feedback anyway.
        self._serializer = URLSafeSerializer(token or "no token", signer_kwargs={"digest_method": hashlib.sha256})

    def _read(self, text: str, kind: type) -> Any:
        try:
            return kind(**self._serializer.loads(text.encode(errors="replace"), f"{kind.__name__} {FORMAT}"))
        except BadData:
            return None

    def signed(self, content: Pass | Receipt) -> str:
        return self._serializer.dumps(asdict(content), f"{type(content).__name__} {FORMAT}")

    def new_pass(self, agent: str | None, hours: float) -> str:
        return self.signed(Pass(agent, time.time() + 3600 * hours))

    def valid_pass(self, text: str) -> Pass | None:
        found: Pass | None = self._read(text, Pass)
        return found if found and found.until > time.time() else None

    def receipt(self, text: str) -> Receipt | None:
        found: Receipt | None = self._read(text, Receipt)
        return found
