"""From a table's posts to dialogues: ordering a conversation, and unfolding a tree of replies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from offrl.corpus import limits
from offrl.corpus.dialogue import GROUP, REPEATED, USER, Dialogue, Message
from offrl.errors import UserError
from offrl.storage.stage import fingerprint


@dataclass(frozen=True, slots=True)
class Post:
    """A message that names the one it answers."""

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

    def message(self) -> Message:
        extra = {"author": self.author, "time": self.time and self.time.isoformat()}
        return Message(self.role, self.text, {key: value for key, value in extra.items() if value})


def _in_order(posts: Sequence[Post]) -> list[Post]:
    """Equal times keep the order given."""
    untimed = [post for post in posts if post.time is None]
    if 0 < len(untimed) < len(posts) and len({post.order for post in posts}) < len(posts):
        raise UserError(
            f"{untimed[0].where}: this message has no time, so its place is unknown. Fill it in, or keep the file's "
            "order with data.columns.time=none."
        )
    return sorted(posts, key=lambda post: post.order if untimed else (post.time, post.order))


def dialogue_of(name: str, posts: Sequence[Post]) -> Dialogue:
    ordered = _in_order(posts)
    if ordered != posts and all(post.time and post.time.date() == date(1970, 1, 1) for post in posts):
        hours = (ordered[-1].time - ordered[0].time).total_seconds() / 3600
        if hours > 12:
            raise UserError(
                f"{ordered[0].where}: the times have no date, and this chat may run past midnight. Add a date column, "
                "or keep the file's order with data.columns.time=none."
            )
    return Dialogue(name, tuple(post.message() for post in ordered))


def _distinct(posts: Sequence[Post], counts: Counter[str]) -> dict[str, Post]:
    found: dict[str, Post] = {}
    for post in posts:
        first = found.setdefault(post.id, post)
        if replace(post, where=first.where) != first:
            raise UserError(f"{post.where}: the id {post.id} is also that of another message ({first.where}).")
        if first is not post:
            counts["repeated rows dropped"] += 1
    return found


def _paths(root: Post, replies: dict[str, list[Post]]) -> Iterator[list[Post]]:
    """One for each customer who takes the thread on. Agents count as one side, whichever of them answers."""

    def side(post: Post) -> str:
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
            yield Dialogue(root.id if number == 1 else f"{root.id}/{number}", tuple(messages))
    if stray := next((post for post in known.values() if post.id not in used), None):
        raise UserError(f"{stray.where}: message {stray.id} follows a circle of replies, so its thread has no start.")
