"""From a table's posts to dialogues, by unfolding a tree of replies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from offrl.core.errors import UserError
from offrl.core.storage.stage import fingerprint
from offrl.data import limits
from offrl.data.dialogue import CONTEXT_ONLY, CUSTOMER, GROUP, REPEATED, USER, Dialogue, Message
from offrl.data.formats.names import UNDECIDED

REPEATED_ROWS = "repeated rows dropped"


class Post(NamedTuple):
    """One row of a table."""

    where: str
    role: str
    """Empty for a blank message, which only links others."""
    text: str
    time: Any
    order: float
    id: str
    """Its own id in a thread, and otherwise its conversation's."""
    parent: str
    author: str
    row_id: str
    customer: str = ""
    is_automatic: bool = False
    is_opening: bool = False
    parts: tuple[Message, ...] = ()
    """Its messages, if it holds several."""

    def message(self) -> Message:
        extra = {"author": self.author, "time": self.time and self.time.isoformat(), CONTEXT_ONLY: self.is_automatic}
        return Message(self.role, self.text, {key: value for key, value in extra.items() if value})

    def messages(self) -> list[Message]:
        time = {"time": self.time.isoformat()} if self.time else {}
        return [Message(part.role, part.content, part.extra | time) for part in self.parts] or [self.message()]


def customer_among(posts: Sequence[Post]) -> dict[str, str]:
    """The field that names the first customer, if any post does."""
    return next(({CUSTOMER: post.customer} for post in posts if post.customer), {})


def _distinct(posts: Sequence[Post], counts: Counter[str]) -> dict[str, Post]:
    found: dict[str, Post] = {}
    for post in posts:
        first = found.setdefault(post.id, post)
        if post._replace(where=first.where) != first:
            raise UserError(f"{post.where}: the id {post.id} is also that of another message ({first.where}).")
        if first is not post:
            counts[REPEATED_ROWS] += 1
    return found


def _paths(root: Post, replies: dict[str, list[Post]]) -> Iterator[list[Post]]:
    """One for each customer who takes the thread on. Agents count as one side, whichever of them answers."""

    def side(post: Post) -> str:
        if post.role.startswith(UNDECIDED):
            return post.role
        return f"customer {post.author}" if post.role == USER else "agent"

    path: list[Post] = []
    stack = [(0, [root])]
    while stack:
        depth, turn = stack.pop()
        answers: dict[str, list[Post]] = defaultdict(list)
        for post in turn:  # grows as it is read, by the same side's follow-ups
            for reply in replies.get(post.id, ()):
                (turn if side(reply) == side(turn[0]) or not reply.role else answers[side(reply)]).append(reply)
        path[depth:] = turn
        limits.check_messages(len(path), turn[-1].where)
        stack += [(len(path), answer) for answer in reversed(answers.values())]
        if not answers:
            yield list(path)


def _by_time(path: list[Post]) -> list[Post]:
    """A reply never comes before what it answers, whatever the clocks say."""
    if any(post.time is None for post in path):
        return path
    times: dict[str, Any] = {}
    for post in path:
        times[post.id] = max(post.time, times.get(post.parent, post.time))
    return sorted(path, key=lambda post: times[post.id])


def threads(posts: Sequence[Post], counts: Counter[str]) -> Iterator[Dialogue]:
    known = _distinct(posts, counts)
    replies: dict[str, list[Post]] = defaultdict(list)
    for post in known.values():
        replies[post.parent].append(post)
    used: set[str] = set()
    for root in (post for post in known.values() if post.parent not in known):
        for number, path in enumerate(_paths(root, replies), 1):
            spoken = [post for post in _by_time(path) if post.role]
            messages = [post.message() for post in spoken]
            for post, message in zip(spoken, messages, strict=True):
                message.extra.update({REPEATED: True} if post.id in used else {})
            if messages:  # even with one path, so that a later reply does not move the thread to another split
                messages[0].extra[GROUP] = fingerprint(root.id)
            used.update(post.id for post in path)
            yield Dialogue(root.id if number == 1 else f"{root.id}/{number}", tuple(messages), customer_among(spoken))
    if stray := next((post for post in known.values() if post.id not in used), None):
        raise UserError(f"{stray.where}: message {stray.id} follows a circle of replies, so its thread has no start.")
