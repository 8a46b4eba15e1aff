"""Replies from a model behind a URL: several calls at once, each stored as it ends, within a budget of tokens."""

import asyncio
import json
import logging
import re
import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from offrl.core.concurrent import awaited, bounded
from offrl.core.errors import UserError
from offrl.core.storage.stage import fingerprint, stable_seed
from offrl.data.briefing import Briefing
from offrl.data.dialogue import ASSISTANT, USER, Candidate, Dialogue, Example, Message
from offrl.data.forgotten import conversation_names, digest_of
from offrl.data.formats.own_words import without_thoughts
from offrl.models.decoding.interface import SamplingParams
from offrl.models.endpoint.cache import open_replies
from offrl.models.endpoint.client import ChatClient, Declined

log = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4
_THINKING_TOKENS = 4096
_TIMEOUT_SECONDS = 1800
"""A call that is given up is paid for and made again, so even one that is queued or thinking must fit."""
_HARMLESS = [{"role": USER, "content": "Say OK."}]
_TEMPLATE_TOKENS = 16
"""The most that a chat template adds to a message, for the budget."""
_CONTROL = re.compile(r"<(?=[|\uff5c/\w][^\s<>]{0,40}>)|\[(?=/?[A-Z_]{3,20}\])")
"""The start of text such as <|im_end|> or [INST], which a server would turn into a token."""
_YOUR_TURN = "(The customer is waiting for your next message.)"

Reply = tuple[str, bool]
"""Its text, and whether it was cut off."""


@dataclass(frozen=True)
class Server:
    """Where a writer is, and how hard it may be used."""

    url: str
    model: str
    concurrency: int
    retries: int
    key: str
    budget: int | None
    account: str
    """What the tokens spent are counted under, over all of a job's attempts."""


def request_messages(chat: Sequence[Message], window: int) -> list[dict[str, str]]:
    """A chat in the one shape that every server takes: a system prompt, then turns that start and end with the user."""
    spoken_from = next((index for index, m in enumerate(chat) if m.role in (USER, ASSISTANT)), len(chat))
    system = "\n\n".join(message.content for message in chat[:spoken_from])
    room = max(window, _CHARACTERS_A_TOKEN * window - len(system))
    turns: list[tuple[str, str]] = []
    for message in reversed(chat[spoken_from:]):
        if turns and len(message.content) > room:
            break
        text = message.content[-room:]
        room -= len(text)
        is_spoken = message.role in (USER, ASSISTANT)
        turns.insert(0, (message.role, text) if is_spoken else (USER, f"({message.role}: {text})"))
    if not turns or turns[-1][0] != USER:  # or the server would go on with the agent's last message
        turns.append((USER, _YOUR_TURN))
    if turns[0][0] != USER:
        turns.insert(0, (USER, _YOUR_TURN))
    joined = [(role, "\n".join(text for _, text in run)) for role, run in groupby(turns, lambda turn: turn[0])]
    opening = [("system", system)] if system else []
    return [{"role": role, "content": _CONTROL.sub("\\g<0>\u200b", text)} for role, text in opening + joined]


class _OverBudget(Exception):
    """The next call could take the job past its budget."""


class _Budget:
    """Holds room for the most that each call in hand could cost, so that the cap is never passed."""

    def __init__(self, server: Server, cache: sqlite3.Connection) -> None:
        self._server = server
        self._cache = cache
        rows = cache.execute("select tokens from spent where account = ?", (server.account,)).fetchall()
        self.spent: int = rows[0][0] if rows else 0
        self._held = 0
        self._settled = asyncio.Event()

    async def hold(self, tokens: int) -> None:
        while self._server.budget and self.spent + self._held + tokens > self._server.budget:
            if not self._held:
                raise _OverBudget
            self._settled.clear()
            await self._settled.wait()
        self._held += tokens

    def settle(self, held: int, spent: int) -> None:
        self._held -= held
        self.spent += spent
        self._cache.execute("insert or replace into spent values (?, ?)", (self._server.account, self.spent))
        self._settled.set()


def _tokens_spent(answer: dict[str, Any]) -> int | None:
    usage = answer.get("usage")
    total = usage.get("total_tokens") if isinstance(usage, dict) else None
    return total if isinstance(total, int) else None


def _reply_of(choice: dict[str, Any]) -> Reply | None:
    """None for a refusal."""
    message = choice["message"]
    if message.get("refusal") or choice.get("finish_reason") == "content_filter":
        return None
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    text = without_thoughts(str(content)).strip().encode(errors="replace").decode()
    return text, choice.get("finish_reason") == "length"


class EndpointWriter:
    """Gives each agent turn its replies. One that the server refuses is left out."""

    def __init__(self, server: Server, window: int, max_new_tokens: int) -> None:
        self._server = server
        self._client = ChatClient("endpoint", server.url, server.model, server.retries, server.key, _TIMEOUT_SECONDS)
        self._window = window
        self._max_new_tokens = max_new_tokens
        self._thinks = False

    def __call__(self, examples: Sequence[Example], briefing: Briefing, sampling: SamplingParams) -> list[Example]:
        dialogues = [example.dialogue for example in examples]
        asked = [
            (dialogue, turn, request_messages(chat, self._window))
            for dialogue in dialogues
            for turn, chat in briefing.chats(dialogue).items()
        ]
        written = iter(awaited(self._write_all(asked, sampling)))

        def candidates(turn: int) -> list[Candidate]:
            return [Candidate(turn, rank, text, cut_off=cut_off) for rank, (text, cut_off) in enumerate(next(written))]

        return [dialogue.answered(candidates) for dialogue in dialogues]

    async def _write_all(self, asked: list[tuple[Dialogue, int, Any]], sampling: SamplingParams) -> list[list[Reply]]:
        faults: list[Exception] = []
        refusals = Counter[str]()
        server = self._server

        async def write(case: tuple[Dialogue, int, Any]) -> list[Reply]:
            """After a fault no call starts, and those in hand end and are stored, since they are paid for."""
            dialogue, turn, messages = case
            # Equal chats, such as those before a greeting, share a greedy reply and have their own samples.
            drawn = [sampling.seed, dialogue.id, turn] if sampling.search == "sample" else []
            settings = replace(sampling, count=1).identity(), self._max_new_tokens, drawn
            try:
                if not faults:
                    key = fingerprint(server.url.rstrip("/"), server.model, messages, settings)
                    found = await self._write(key, dialogue, messages, sampling, cache, budget)
                    refusals["a refusal"] += found.count(None)
                    return [reply for reply in found if reply]
            except Declined as error:
                refusals[str(error)] += sampling.count
            except (UserError, _OverBudget) as error:
                faults.append(error)
            return []

        with closing(open_replies()) as cache:
            budget = _Budget(server, cache)
            async with self._client.connected():
                written = await bounded(write, asked, server.concurrency)
        if faults and isinstance(faults[0], _OverBudget):
            raise UserError(
                f"The endpoint has used {budget.spent:,} tokens, and one more call could pass its `budget` of "
                f"{server.budget:,}. Raise that to go on. Finished calls are kept."
            )
        if faults:
            raise faults[0]
        if reasons := ", ".join(f"{reason} for {count}" for reason, count in (+refusals).most_common()):
            log.warning("The endpoint did not write %d replies, which are set aside: %s", refusals.total(), reasons)
        log.info("The endpoint has used %s tokens", f"{budget.spent:,}")
        return written

    async def _write(
        self,
        key: str,
        dialogue: Dialogue,
        messages: Any,
        sampling: SamplingParams,
        cache: sqlite3.Connection,
        budget: _Budget,
    ) -> list[Reply | None]:
        """Asks until there are enough replies, since a server may give only one for each call."""
        rows = cache.execute("select replies from replies where key = ?", (key,)).fetchall()
        found = [reply and tuple(reply) for reply in json.loads(rows[0][0])] if rows else []
        while len(found) < sampling.count:
            options: dict[str, Any] = {"temperature": 0}
            if sampling.search == "sample":
                options = {"temperature": sampling.temperature, "seed": stable_seed(key, len(found)) % 2**31}
            if sampling.top_p:
                options["top_p"] = sampling.top_p
            if sampling.count - len(found) > 1:
                options["n"] = sampling.count - len(found)
            try:
                found += await self._call(messages, options, budget)
            except Declined:
                await self._require_some_answer(budget)
                raise
            names = sorted(conversation_names(dialogue.id))
            row = key, digest_of(names[-1]), digest_of(names[0]), json.dumps(found)
            cache.execute("insert or replace into replies values (?, ?, ?, ?)", row)
        return found[: sampling.count]

    async def _require_some_answer(self, budget: _Budget) -> None:
        """Some servers give the status of one bad chat when an account has run out, which is no turn's refusal."""
        try:
            await self._call(_HARMLESS, {}, budget)
        except Declined as error:
            raise UserError(
                f"The endpoint refuses every request, with {error}. Check its `model`, its key and your credit. "
                "Finished calls are kept."
            ) from None

    async def _call(self, messages: Any, options: dict[str, Any], budget: _Budget) -> list[Reply | None]:
        """Thoughts count toward a server's limit, so a model that uses it all on them is given more from then on."""
        has_room = self._thinks
        length = self._max_new_tokens + (_THINKING_TOKENS if has_room else 0)
        most = sum(len(each["content"].encode()) + _TEMPLATE_TOKENS for each in messages) + options.get("n", 1) * length
        await budget.hold(most)
        spent = 0
        try:
            answer = await self._client.complete(messages, options | {"max_tokens": length})
            spent = _tokens_spent(answer) or most
        finally:
            budget.settle(most, spent)
        replies = [_reply_of(choice) for choice in answer["choices"]] or [None]
        if not has_room and any(map(_was_still_thinking, answer["choices"])):
            self._thinks = True
            return await self._call(messages, options, budget)
        return replies


def _was_still_thinking(choice: dict[str, Any]) -> bool:
    """Whether the limit fell within its thoughts, which some servers hide, or within the reply after them."""
    message = choice["message"]
    content = str(message.get("content") or "")
    has_thoughts = message.get("reasoning") or message.get("reasoning_content") or without_thoughts(content) != content
    return choice.get("finish_reason") == "length" and bool(has_thoughts or not content)
