"""What a server does with a request, apart from HTTP: which model answers, what is shown, and what is logged."""

import asyncio
import logging
import time
import uuid
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import Event, FeedbackLog
from offrl.core.storage.feedback_store import FeedbackStore
from offrl.data.dialogue import ASSISTANT
from offrl.data.formats.fields import flattened
from offrl.data.limits import checked_text
from offrl.serving.batcher import Batcher
from offrl.serving.chats import GivenChat
from offrl.serving.metrics import Metrics
from offrl.serving.retrieving import Retrieving
from offrl.serving.schema import Answer, Completed, Draft, Outcome, Question, Suggestion
from offrl.serving.served import ServedLists, expected_loss, served_list, turn_key
from offrl.serving.signing import Receipt, Signer
from offrl.serving.trial import AGENT, WITHHELD, Trial
from offrl.suggest.exploring import POOL
from offrl.suggest.request import SuggestRequest, check_json
from offrl.suggest.suggester import Suggester, Suggestions

_NOT_DRAWN = "A request without `conversation`, which under /v1 is `user`, is not explored, and cannot be replayed."
_NOT_OURS = "it is not one that /suggest gave under this token. Send that, or the `conversation` and its `messages`."
_warn_once = cache(logging.getLogger(__name__).warning)


class NotStored(Exception):
    """The feedback could not be written, and may be sent again."""


@dataclass(frozen=True)
class _Turn:
    """A request's chat, with the model and the trial's group that it gets."""

    chat: GivenChat
    name: str
    model: Suggester
    group: str | None


class SuggestionService:
    """Answers requests from a batcher's models."""

    def __init__(
        self, batcher: Batcher, log: FeedbackLog | FeedbackStore | None, trial: Trial, token: str | None = None
    ) -> None:
        self.batcher = batcher
        self.log = log
        self.trial = trial
        self.token = token
        self.signer = Signer(token)
        self.metrics = Metrics(batcher)
        self._served = ServedLists()
        self._retrieving = Retrieving()

    def _turn(self, asked: Question | Draft | Outcome) -> _Turn:
        names = list(self.batcher.models)
        if asked.model is not None and asked.model not in names:
            raise UserError(f"model: choose from {', '.join(names)}.")
        chat = GivenChat.of(asked)
        name, group = self.trial.assigned(chat.conversation, chat.agent, names)
        name = name or asked.model or names[0]
        return _Turn(chat, name, self.batcher.models[name], group)

    async def _prepared(self, turn: _Turn, asked: Question | Draft) -> tuple[SuggestRequest, dict[str, Any]]:
        """The request to decode, and the keys that its answer has only where they say something."""
        request = turn.chat.request(asked)
        about: dict[str, Any] = {}
        if self.trial.pilot:
            about["withheld"] = turn.group == WITHHELD
        if self.trial.split:
            about["model"] = turn.name
        if about.get("withheld"):
            return request, about
        warnings = turn.model.ignored(replace(request, fields=asked.fields))  # a ticket holds many that nobody chose
        request, late = await self._retrieving(turn.model, request)
        return request, about | {"warnings": warnings + late} if warnings or late else about

    async def _decoded(self, turn: _Turn, request: SuggestRequest) -> Suggestions:
        return await asyncio.wrap_future(self.batcher.submit(turn.model, request))

    async def _pool(self, turn: _Turn, request: SuggestRequest, explores: bool) -> Suggestions:
        pool = await self._decoded(turn, request)
        if not explores:
            return pool
        # A wider search may put other replies first, so it only adds to the model's own list.
        wider = await self._decoded(turn, replace(request, k=max(request.k, POOL)))
        own = {each["text"] for each in pool}
        return [*pool, *(each for each in wider if each["text"] not in own)][: max(request.k, POOL)]

    async def suggest(self, question: Question) -> Answer:
        began = time.monotonic()
        turn = self._turn(question)
        request, about = await self._prepared(turn, question)
        if about.get("withheld"):
            return Answer(id=await asyncio.to_thread(self._id, turn, question, [], []), suggestions=[], **about)
        if self.trial.temperature and not request.conversation:
            about["warnings"] = [*about.get("warnings", ()), _NOT_DRAWN]
            _warn_once(_NOT_DRAWN)
        temperature = self.trial.temperature if request.conversation and not request.typed else None
        pool = await self._pool(turn, request, bool(temperature))
        served = served_list(turn.model, request, pool, temperature)
        if self.log and (request.conversation or not (request.typed or request.fields)):  # or it might be another's
            self._served.add(turn_key(turn.name, request.conversation, request.messages), served)
        if temperature:
            self.metrics.explored(expected_loss(served))
        shown = [Suggestion(**pool[index]) for index in served["shown"]]
        name = await asyncio.to_thread(self._id, turn, question, [each.text for each in shown], [served])
        self.metrics.latency.observe(time.monotonic() - began)
        return Answer(id=name, suggestions=shown, **about)

    async def complete(self, draft: Draft) -> Completed:
        turn = self._turn(draft)
        request, about = await self._prepared(turn, draft)
        offers = [] if about.get("withheld") else await self._decoded(turn, request)
        return Completed(**(offers[0] if offers else {"text": "", "confidence": None}), **about)

    def _receipt(self, turn: _Turn, chat: GivenChat, shown: list[str], lists: list[dict[str, Any]]) -> Receipt:
        """`chat` is as much of the turn's as is to be logged."""
        cleaning = turn.model.cleaning
        logged = {
            "conversation": chat.conversation or uuid.uuid4().hex,
            "model": turn.name,
            "fingerprint": lists[0]["fingerprint"] if lists else turn.model.fingerprint,
            "group": turn.group,
            "context": [message.as_dict() for message in cleaning.messages(chat.messages)],
        }
        fields = turn.chat.logged_fields(cleaning)
        for served in lists:
            fields |= served.pop("fields")
        more = {"fields": fields, AGENT: chat.agent, "grouped_by": turn.group and self.trial.by}
        logged |= {key: value for key, value in more.items() if value}
        return Receipt(logged, [cleaning.text(text, ASSISTANT) for text in shown], lists)

    def _id(self, turn: _Turn, question: Question, shown: list[str], lists: list[dict[str, Any]]) -> str:
        receipt = self._receipt(turn, turn.chat.latest(), shown, [dict(each) for each in lists])
        if question.typed:
            receipt = replace(receipt, before_typing=[])
            first = self.signer.receipt(question.follows or "")
            if first and first.before_typing is None and first.turn == receipt.turn:
                receipt = replace(receipt, lists=[*first.lists, *receipt.lists], before_typing=first.shown)
        return self.signer.signed(receipt)

    def _restated(self, outcome: Outcome) -> Receipt:
        """For feedback that holds its own chat and list. The rest is known only while this process remembers it."""
        turn = self._turn(outcome)
        if not turn.chat.conversation:
            raise UserError("conversation: Field required, unless `id` is one that /suggest gave.")
        names = (turn.chat.conversation, None)
        lists = self._served.of(*(turn_key(turn.name, name, turn.chat.messages) for name in names))
        if outcome.shown and not lists:
            self.metrics.without_lists.inc()
        return self._receipt(turn, turn.chat, outcome.shown, lists)

    def _event(self, outcome: Outcome) -> tuple[Event, str]:
        """The event, and its kind for the metrics."""
        given = self.signer.receipt(outcome.id or "")
        has_chat = outcome.messages is not None or outcome.ticket is not None
        rated = given.turn["conversation"] if given else outcome.conversation
        is_a_turn = has_chat or outcome.sent is not None or "used" in outcome.model_fields_set
        if rated and outcome.satisfaction is not None and not is_a_turn:
            return Event.of_rating(rated, outcome.satisfaction), "rating"
        if not (given or has_chat):
            raise UserError(f"id: {_NOT_OURS}")
        receipt = given or self._restated(outcome)
        if outcome.used is not None and outcome.used >= len(receipt.shown):
            raise UserError("used: it must be an index into the suggestions that were shown.")
        models = self.batcher.models
        cleaning = models.get(receipt.turn["model"], next(iter(models.values()))).cleaning
        sent = outcome.sent and cleaning.text(outcome.sent, ASSISTANT)
        taken = receipt.taken(outcome.used, sent, "used" in outcome.model_fields_set) if given else outcome.used
        shown, used = receipt.as_logged(taken)
        turn = receipt.turn | {"sent_reply": sent, "characters": len(outcome.sent or "") or None}
        if outcome.agent:
            turn.setdefault(AGENT, outcome.agent)
        if given and outcome.fields:
            turn["fields"] = cleaning.masked(flattened(outcome.fields)) | turn.get("fields", {})
        turn |= outcome.model_dump(include={"seconds", "keystrokes", "satisfaction"})
        # An answer's id is the same each time for one turn, to which an agent may send two replies.
        event = Event.of(shown, used, turn, [outcome.id, sent] if given else outcome.id, receipt.lists)
        return event, "none shown" if not shown else "unused" if used is None else "used"

    def feedback(self, outcome: Outcome) -> bool:
        """Whether it was stored."""
        for text in (outcome.conversation, outcome.agent, outcome.id, outcome.sent, *outcome.shown):
            checked_text(text or "", "The feedback")
        check_json([outcome.fields], "fields")
        event, kind = self._event(outcome)
        if self.log:
            try:
                self.log.append(event)
            except OSError as error:
                raise NotStored(f"{error.strerror or 'the store did not take it'}.") from error
            except UserError as error:  # the log was replaced by another kind of file
                raise NotStored(str(error)) from error
        self.metrics.feedback.labels(kind).inc()
        return self.log is not None
