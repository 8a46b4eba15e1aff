"""A T5 model that reads a dialogue and gives its state."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM

from offrl.core.errors import UserError
from offrl.data.dialogue import ASSISTANT, USER, Candidate, Dialogue, Example, Message
from offrl.models.loading import load_model, load_tokenizer
from offrl.models.memory import in_batches, pack_budget
from offrl.models.tokens.packing import padded
from offrl.models.tokens.prompt_format import plain_tokenizer
from offrl.models.tokens.tree import Ids
from offrl.training.tracker.asking import Asking
from offrl.training.tracker.slots import joint_goal, states_of

_SPEAKERS = {USER: "[user]", ASSISTANT: "[system]"}


class Tracker:
    """A model that reads a chat and gives its state."""

    def __init__(self, source: str | Path, asking: Asking, length: int) -> None:
        # The fused kernels cannot train T5's position bias, and their fallback is slower than plain attention.
        self.t5: Any = load_model(AutoModelForSeq2SeqLM, source, dtype=torch.float32, attn_implementation="eager")
        self.tokenizer = load_tokenizer(source)
        self.asking = asking
        self._length = length
        plain = plain_tokenizer(self.tokenizer)
        # Values are in lower case, and a model copies them more easily from text that is too.
        self._encode = lru_cache(4096)(lambda text: tuple(plain.encode(text.lower(), add_special_tokens=False).ids))
        longest = max(len(self.ended(prompt)) for prompt in asking.prompts)
        if longest >= length:
            raise UserError(f"tracker.length must be above {longest}, the tokens of the longest slot's description.")

    def ended(self, text: str) -> Ids:
        return (*self._encode(text), self.tokenizer.eos_token_id)

    def question(self, messages: Sequence[Message], prompt: str) -> Ids:
        """Encodes the chat and the prompt, dropping the oldest history to fit."""
        spoken = (f"{_SPEAKERS[m.role]} {m.content}" for m in messages if m.role in _SPEAKERS)
        return (*(token for text in spoken for token in self._encode(text)), *self.ended(prompt))[-self._length :]

    def inputs(self, questions: Sequence[Ids]) -> dict[str, torch.Tensor]:
        ids = padded(questions, self.t5.device)
        return {"input_ids": ids.where(ids >= 0, self.tokenizer.pad_token_id), "attention_mask": (ids >= 0).long()}

    @torch.inference_mode()
    def _answers(self, questions: Sequence[Ids]) -> list[str]:
        most = self.asking.answer_tokens
        found = self.t5.generate(**self.inputs(questions), max_new_tokens=most, do_sample=False, num_beams=1)
        return [text.strip() for text in self.tokenizer.batch_decode(found, skip_special_tokens=True)]

    def _tracked(self, dialogue: Dialogue, replies: dict[int, str]) -> Example:
        messages = [replace(m, content=replies.get(turn, m.content)) for turn, m in enumerate(dialogue.messages)]
        states = states_of(dialogue)
        asking = self.asking
        found = []
        questions = [self.question(messages[: turn + 1], prompt) for turn in states for prompt in asking.prompts]
        answers = iter(in_batches(self._answers, questions, list(map(len, questions)), 2 * pack_budget(self.t5)))
        for turn, gold in states.items():
            state = asking.state([next(answers) for _ in asking.prompts])
            found.append(Candidate(turn, 0, json.dumps(state), measures=joint_goal(state, gold, asking.slots)))
        return Example(dialogue, tuple(found))

    def track(self, examples: Sequence[Example], keys: Collection[tuple[str, str]]) -> list[Example]:
        """Each customer turn's state, with the agent's turns replaced by their first candidates, if they have any."""
        return [
            self._tracked(e.dialogue, {turn[0].turn: turn[0].text for turn in e.generated()})
            if not keys or (e.dialogue.id, e.dialogue.key) in keys
            else Example(e.dialogue)
            for e in examples
        ]
