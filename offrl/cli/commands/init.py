"""A first job file for a user's chats."""

import json
import logging
import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import yaml

from offrl.core.config.loading import load_corpus
from offrl.core.config.parts import Context
from offrl.core.errors import UserError
from offrl.data.dialogue import PAIR, Dialogue
from offrl.data.reading import describe
from offrl.data.splits import Splitter, cleaning_of
from offrl.data.text.words import DIALOGUES_FOR_A_LANGUAGE, ENGLISH, main_language

log = logging.getLogger(__name__)
_DPO = "\nmethods:\n  # Learns from the chosen and rejected replies, as they are.\n  dpo: {candidates: {count: 0}}\n"
_ACTIONS = "  # The model sees actions and look-ups, so send those when you serve it.\n  include: [tool]\n"
_BYTES_A_TOKEN = 3.5
_MOST_TOKENS = 256
_ENOUGH_TURNS = 8000
"""With candidates for this many, a job on two cores stays within hours."""


def _context(reply_bytes: list[int], has_actions: bool) -> str:
    """The job's `context` section, with room for nine replies in ten."""
    long = sorted(reply_bytes)[len(reply_bytes) * 9 // 10]
    tokens = min(_MOST_TOKENS, max(Context().max_new_tokens, 8 * math.ceil(long / _BYTES_A_TOKEN / 8)))
    text = f"\ncontext:\n  # A longer reply is cut off. This fits nine in ten of yours.\n  max_new_tokens: {tokens}\n"
    return text + _ACTIONS if has_actions else text


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _model(language: str) -> tuple[str, str]:
    """The job's `model`, and the reason for it."""
    if language != ENGLISH:
        return "Qwen/Qwen3-0.6B-Base", f"These chats are in `{language}`, and it knows many languages. It wants a GPU."
    if _has_gpu():
        return "HuggingFaceTB/SmolLM2-135M", "This machine has a GPU, and it learns more from a chat than distilGPT2."
    return "distilbert/distilgpt2", "On a CPU, it learns as much in a given time as a larger one, and answers sooner."


def write_starter(data: str, options: Sequence[str], out: Path) -> str:
    """The chats are read first, so that the job is known to read them. Returns what to tell the user."""
    if out.exists():
        raise UserError(f"{out} exists. Choose another --out.")
    corpus = load_corpus(data, options)
    splitter = Splitter(corpus.data, cleaning_of(corpus))
    pairs = 0
    lengths = []
    has_actions = False
    first: list[Dialogue] = []
    for dialogue in (dialogue for split, dialogue in splitter if split == "train"):
        lengths += [len(dialogue.messages[turn].content.encode()) for turn in dialogue.agent_turns]
        has_actions = has_actions or any(message.role == "tool" for message in dialogue.messages)
        if len(first) < DIALOGUES_FOR_A_LANGUAGE:
            first.append(dialogue)
        pairs += PAIR in dialogue.messages[-1].extra
    if not lengths:
        raise UserError(f"{data} has no agent turn to train on. Name the agent with data.agent=NAME.")
    given = {"out": f"runs/{out.stem}"} | corpus.model_dump(mode="json", exclude_defaults=True)
    template = files("offrl.cli.commands").joinpath("starter.yaml").read_text()
    model, reason = _model(main_language(first))
    template = template.replace("# MODEL", f"# {reason}\nmodel: {model}")
    share = json.dumps(max(0.001, round(min(1, _ENOUGH_TURNS / len(lengths)), 3)))
    own = yaml.safe_dump(given, sort_keys=False, allow_unicode=True)
    if "context" not in corpus.model_fields_set:
        own += _context(lengths, has_actions)
    if pairs:
        template = template.replace("\nmethods:\n", _DPO)
    for warning in splitter.reader.warnings():
        log.warning("%s", warning)
    out.write_text(template.replace("SHARE", share).replace("# YOURS\n", own), "utf-8")
    return f"Read {describe(splitter.reader.counts)}.\nWrote {out}. Look it over, then: offrl run {out}"
