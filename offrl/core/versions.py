"""The version of each built-in reward, metric and stage. A method's is in its own record.

Raise one whenever the same inputs would give other weights or numbers. Stored stages are then made again.
"""

from typing import Any

VERSIONS = {
    "judge": 1,
    "typing": 2,
    "click_bank": 2,
    "index": 3,
    "guard": 1,
    "leaks": 1,
    "words": 1,
    "selector": 1,
    "tracker": 1,
    "macros": 1,
    "bertscore": 1,
    "strict_click": 2,
    "bleurt": 1,
    "learned": 1,
    "stock_replies": 2,
    "bleu": 2,
    "meteor": 2,
    "perplexity": 1,
}


def versioned(name: str, identity: Any, version: int | None = None) -> Any:
    """`identity` for a fingerprint, with the version if that has ever been raised."""
    version = version or VERSIONS[name]
    return identity if version == 1 else [identity, {name: version}]
