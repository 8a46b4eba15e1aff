"""The order of a conversation's rows, and the rows that an export holds twice."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import date, time
from itertools import pairwise
from typing import Any

from offrl.core.errors import UserError
from offrl.data.formats.threads import REPEATED_ROWS, Post


def _direction(posts: list[Post]) -> int:
    """1 if the times only rise down the file, -1 if they only fall, and otherwise 0."""
    times = [post.time for post in posts if post.time and not post.is_opening]
    steps = {later > earlier for earlier, later in pairwise(times) if later != earlier}
    return 0 if len(steps) != 1 else 1 if True in steps else -1


def is_newest_first(conversations: Iterable[list[Post]]) -> bool:
    directions = set()
    for posts in conversations:
        directions.add(_direction(posts))
        if 1 in directions:
            return False
    return -1 in directions


def without_repeats(posts: list[Post], counts: Counter[str]) -> list[Post]:
    """Overlapping exports repeat rows. People repeat themselves too, so a time to the minute is not enough."""
    if len({post.text for post in posts}) == len(posts):
        return posts
    moments: dict[Any, Counter[Any]] = defaultdict(Counter)
    for post in posts:
        moments[post.time, post.order, post.row_id][post.role, post.author, post.text] += 1
    copies = {moment: min(said.values()) for moment, said in moments.items()}
    doubled = [moment for moment in moments if copies[moment] > 1]
    kept = []
    seen: Counter[Any] = Counter()
    for post in posts:
        moment = (post.time, post.order, post.row_id)
        said = (post.role, post.author, post.text)
        is_exact = post.row_id or (post.time and (post.time.second or post.time.microsecond))
        has_clock = bool(post.time) and post.time.time() != time.min
        is_run = (has_clock or post.order) and (len(doubled) > 1 or len(moments[moment]) > 1)
        seen[moment, said] += 1
        if (is_exact or is_run) and seen[moment, said] * copies[moment] > moments[moment][said]:
            counts[REPEATED_ROWS] += 1
        else:
            kept.append(post)
    return kept


def in_order(posts: list[Post], newest_first: bool) -> list[Post]:
    """Sorts by turn number where each row has its own, and otherwise by time. Ties keep the file's direction."""
    openings = [post for post in posts if post.is_opening]
    if openings:
        return openings + in_order([post for post in posts if not post.is_opening], newest_first)
    if len(posts) == len({post.order for post in posts}):
        return sorted(posts, key=lambda post: post.order)
    untimed = [post for post in posts if post.time is None]
    if len(untimed) == len(posts):
        return sorted(posts, key=lambda post: post.order)
    if untimed:
        raise UserError(
            f"{untimed[0].where}: this message has no time, so its place is unknown. Fill it in, or keep the file's "
            "order with data.columns.time=none."
        )
    ordered = sorted(posts[::-1] if newest_first else posts, key=lambda post: (post.time, post.order))
    has_no_dates = ordered[-1].time.date() == date(1970, 1, 1) == ordered[0].time.date()
    if has_no_dates and ordered != posts and (ordered[-1].time - ordered[0].time).total_seconds() > 12 * 3600:
        raise UserError(
            f"{ordered[0].where}: the times have no date, and this chat may run past midnight. Add a date column, "
            "or keep the file's order with data.columns.time=none."
        )
    return ordered
