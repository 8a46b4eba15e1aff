"""What a server does with a request, apart from HTTP: which model answers, what is shown, and what is logged."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import cache
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import Event, FeedbackLog
from offrl.core.storage.feedback_store import FeedbackStore
from offrl.data.customers import Identity
from offrl.data.dialogue import ASSISTANT, CUSTOMER, Dialogue
from offrl.data.formats.fields import flattened
from offrl.data.limits import checked_text
from offrl.serving.batcher import Batcher
from offrl.serving.metrics import Metrics
from offrl.serving.schema import Answer, ChatRequest, Completed, Draft, Outcome, Question, Suggestion
from offrl.serving.served import ServedLists, expected_loss, served_list, turn_key
from offrl.serving.trial import WITHHELD, Trial, group_of, is_drawn, model_group
from offrl.suggest.exploring import POOL
from offrl.suggest.request import SuggestRequest, chat_of, check_json

_NOT_DRAWN = "A request without `conversation`, which under /v1 is `user`, is not explored, and cannot be replayed."
_warn_once = cache(logging.getLogger(__name__).warning)


class NotStored(Exception):
    """The feedback could not be written, and may be sent again."""


class SuggestionService:
    """Answers requests from a batcher's models."""

    def __init__(self, batcher: Batcher, log: FeedbackLog | FeedbackStore | None, trial: Trial) -> None:
        self.batcher = batcher
        self.log = log
        self.trial = trial
        self.metrics = Metrics(batcher)
        self._served = ServedLists()

    def model_of(self, turn: ChatRequest, conversation: str | None) -> str:
        names = list(self.batcher.models)
        if turn.model is not None and turn.model not in names:
            raise UserError(f"model: choose from {', '.join(names)}.")
        if (self.trial.pilot or self.trial.split) and not conversation:
            raise UserError("A pilot or a split needs each request's `conversation`, which under /v1 is `user`.")
        if self.trial.split:
            return names[is_drawn("split", conversation or "", self.trial.split)]
        return turn.model or names[0]

    def _group(self, conversation: str | None, model: str) -> str | None:
        if self.trial.split:
            return model_group(model)
        return group_of(conversation or "", self.trial.pilot) if self.trial.pilot else None

    def _about(self, model: str, request: SuggestRequest) -> dict[str, Any]:
        """The keys that an answer has only where they say something."""
        about: dict[str, Any] = {}
        if self.trial.pilot:
            about["withheld"] = self._group(request.conversation, model) == WITHHELD
        if self.trial.split:
            about["model"] = model
        warnings = [] if about.get("withheld") else self.batcher.models[model].ignored(request)
        return about | {"warnings": warnings} if warnings else about

    async def suggest(self, question: Question) -> Answer:
        began = time.monotonic()
        request = SuggestRequest.parsed(**question.model_dump(exclude={"model"}))
        model = self.model_of(question, request.conversation)
        about = self._about(model, request)
        if about.get("withheld"):
            return Answer(suggestions=[], **about)
        if self.trial.temperature and not request.conversation:
            about["warnings"] = [*about.get("warnings", ()), _NOT_DRAWN]
            _warn_once(_NOT_DRAWN)
        temperature = self.trial.temperature if request.conversation and not request.typed else None
        pool = await asyncio.wrap_future(self.batcher.submit(model, request))
        if temperature:  # a wider search may put other replies first, so it only adds to the model's own list
            wider = await asyncio.wrap_future(self.batcher.submit(model, replace(request, k=max(request.k, POOL))))
            own = {each["text"] for each in pool}
            pool = [*pool, *(each for each in wider if each["text"] not in own)][: max(request.k, POOL)]
        served = served_list(self.batcher.models[model], request, pool, temperature)
        if self.log and (request.conversation or not (request.typed or request.fields)):  # or it might be another's
            self._served.add(turn_key(model, request.conversation, request.messages), served)
        if temperature:
            self.metrics.explored(expected_loss(served))
        self.metrics.latency.observe(time.monotonic() - began)
        return Answer(suggestions=[Suggestion(**pool[index]) for index in served["shown"]], **about)

    async def complete(self, draft: Draft) -> Completed:
        request = SuggestRequest.parsed(**draft.model_dump(exclude={"model"}))
        model = self.model_of(draft, request.conversation)
        about = self._about(model, request)
        offers = [] if about.get("withheld") else await asyncio.wrap_future(self.batcher.submit(model, request))
        return Completed(**(offers[0] if offers else {"text": "", "confidence": None}), **about)

    def _event(self, outcome: Outcome) -> Event:
        model = self.model_of(outcome, outcome.conversation)
        suggester = self.batcher.models[model]
        cleaning = suggester.cleaning
        messages = chat_of(outcome.messages)
        lists = self._served.of(*(turn_key(model, name, messages) for name in (outcome.conversation, None)))
        turn = {
            "conversation": outcome.conversation,
            "model": model,
            "fingerprint": lists[0]["fingerprint"] if lists else suggester.fingerprint,
            "group": self._group(outcome.conversation, model),
            "context": [message.as_dict() for message in cleaning.messages(messages)],
            "sent_reply": outcome.sent and cleaning.text(outcome.sent, ASSISTANT),
        } | outcome.model_dump(include={"seconds", "keystrokes", "satisfaction"})
        fields = cleaning.masked(flattened(outcome.fields))
        if cleaning.mask and (pseudonym := Identity.of(Dialogue("", tuple(messages))).pseudonym(cleaning.keep)):
            fields[CUSTOMER] = pseudonym
        for served in lists:
            fields |= served.pop("fields")
        if fields:
            turn["fields"] = fields
        if outcome.shown and not lists:
            self.metrics.without_lists.inc()
        shown = [cleaning.text(text, ASSISTANT) for text in outcome.shown]
        return Event.of(shown, outcome.used, turn, outcome.id, lists)

    def feedback(self, outcome: Outcome) -> bool:
        """Whether it was stored."""
        if outcome.used is not None and outcome.used >= len(outcome.shown):
            raise UserError("used: it must be an index into `shown`.")
        for text in (outcome.conversation, outcome.id or "", outcome.sent or "", *outcome.shown):
            checked_text(text, "The feedback")
        check_json([outcome.fields], "fields")
        event = self._event(outcome)
        if self.log:
            try:
                self.log.append(event)
            except OSError as error:
                raise NotStored(f"{error.strerror or 'the store did not take it'}.") from error
            except UserError as error:  # the log was replaced by another kind of file
                raise NotStored(str(error)) from error
        kind = "none shown" if not outcome.shown else "unused" if outcome.used is None else "used"
        self.metrics.feedback.labels(kind).inc()
        return self.log is not None
