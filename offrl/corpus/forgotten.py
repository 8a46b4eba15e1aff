"""The conversations that `offrl forget` has removed, which later reads must leave out."""

import re
from collections.abc import Collection

from offrl.storage.stage import fingerprint

LEFT_OUT = "forgotten dialogues dropped"


def digest_of(name: str) -> str:
    """What is stored in place of an id, which may itself be an address."""
    return fingerprint("forgotten", name)


def conversation_names(dialogue_id: str) -> set[str]:
    """A thread's later branches have ids such as ROOT/2."""
    return {dialogue_id, re.sub(r"/\d+$", "", dialogue_id)}


def is_forgotten(dialogue_id: str, digests: Collection[str]) -> bool:
    return bool(digests) and any(digest_of(name) in digests for name in conversation_names(dialogue_id))
