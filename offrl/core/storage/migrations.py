"""Brings the JSON files that earlier releases stored up to today's format, as they are read."""

from collections.abc import Callable
from typing import Any

Content = dict[str, Any]

STRICT_CLICK_IDENTITY = "a039115e2e6d03d49160374016c21933081c440c1b957cc0600459a508229148"
"""The names of stored stages are hashed from it."""


def _model(saved: Content) -> Content:
    """Format 2 names the model's scorer, and spells out its whole prompt format."""
    scorers = {"click": "click-head", "value": "value", "selector": "selector"}
    if not saved.get("cleaning", {}).get("mask") and ("markup" in saved or "strategy" in saved):
        saved["cleaning"] = saved.get("cleaning", {}) | {"masks_logs": True}
    if "markup" in saved:
        markup = saved.pop("markup")
        later_rules = dict.fromkeys(["reply_header", "exact_template"], not markup.get("template"))
        saved["prompt_format"] = {"template": False, **later_rules} | markup
        saved = {"cleaning": {}, "confidence": None} | saved
    elif saved["method"] != "selector":
        return saved
    return saved | {"scorer": "critic" if saved.get("guide") else scorers.get(saved["method"], "log-probability")}


def _checkpoint(saved: Content) -> Content:
    saved["position"]["validation_score"] = saved["position"].pop("merit")
    return saved


def _bank(saved: Content) -> Content:
    """Format 2 leaves the guard to its own file."""
    return {"language": "en"} | saved


_STEPS: dict[str, list[Callable[[Content], Content]]] = {
    "offrl.json": [_model],
    "checkpoint.json": [_checkpoint],
    "bank.json": [_bank],
}


def format_of(name: str) -> int:
    """The format in which a file of this name is written today."""
    return 1 + len(_STEPS.get(name, ()))


def migrated(name: str, content: Content) -> Content:
    for step in _STEPS.get(name, [])[content["format"] - 1 :]:
        content = step(content)
    return content | {"format": format_of(name)}
