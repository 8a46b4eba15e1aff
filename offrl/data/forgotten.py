"""The conversations that `offrl forget` has removed, which later reads must leave out."""

import re
from collections.abc import Collection

from offrl.core.storage.stage import fingerprint

LEFT_OUT = "forgotten dialogues dropped"


def digest_of(name: str) -> str:
    """What is stored in place of an id, which may itself be an address."""
    return fingerprint("forgotten", name)


def is_positional(dialogue_id: str) -> bool:
    """A dialogue that had no id is named by its place in a file."""
    return bool(re.fullmatch(r".+\.(jsonl?|ndjson|[ct]sv|txt|xlsx|parquet)(\.gz)?:\d+", dialogue_id, re.IGNORECASE))


def digests_of(names: Collection[str]) -> list[str]:
    """Hashes the ids, but for places in a file, which may come to hold another chat."""
    return [digest_of(name) for name in names if not is_positional(name)]


def conversation_names(dialogue_id: str) -> set[str]:
    """A thread's later branches have ids such as ROOT/2."""
    return {dialogue_id, re.sub(r"/\d+$", "", dialogue_id)}


def is_forgotten(dialogue_id: str, digests: Collection[str]) -> bool:
    return bool(digests) and any(digest_of(name) in digests for name in conversation_names(dialogue_id))
