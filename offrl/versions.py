"""The version of each method, built-in reward and metric.

Raise one whenever the same inputs would give other weights or numbers. Stored stages are then made again.
"""

from typing import Any

VERSIONS = {
    "tf": 1,
    "control": 1,
    "tf_all": 1,
    "tf_top": 1,
    "dt": 1,
    "ilql": 1,
    "dpo": 1,
    "mrt": 1,
    "quark": 1,
    "ppo": 1,
    "grpo": 1,
    "click": 1,
    "awr": 1,
    "plugin": 1,
    "value": 1,
    "judge": 1,
    "typing": 1,
    "click_bank": 2,
    "index": 2,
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


def versioned(name: str, identity: Any) -> Any:
    """`identity`, for a fingerprint. Version 1 adds nothing, so that it keeps the keys of the first release."""
    return identity if VERSIONS[name] == 1 else [identity, {name: VERSIONS[name]}]
