"""Logged feedback: each record is a context, a suggestion that was shown, and how it fared."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.feedback_log import RATING
from offrl.core.storage.stage import fingerprint
from offrl.data.dialogue import ASSISTANT, BLANK, FIELDS, GROUP, REPEATED, SHOWN, UNSENT, USER, Dialogue, Message
from offrl.data.formats.candidates import as_context, given_scores, is_exported
from offrl.data.formats.chats import unpacked
from offrl.data.formats.customers import customer_field, customer_keys
from offrl.data.formats.fields import flattened
from offrl.data.formats.json_files import Record, parse_json
from offrl.data.formats.messages import parse_messages
from offrl.data.formats.names import LABEL_COLUMNS, Reader, identifier, plain, truth
from offrl.data.formats.own_words import own_words
from offrl.data.formats.rows import cell_text, exact_id
from offrl.data.formats.scores import outcome_number, unclear_point

_NEEDED = ("context", "suggestion", "reward")


def is_feedback(header: Sequence[Any], reader: Reader) -> bool:
    return all(reader.matches(header, purpose) for purpose in _NEEDED)


def is_our_line(row: Any) -> bool:
    return isinstance(row, dict) and "format" in row and "event" in row


def _without_unread(records: Iterable[Record], reader: Reader) -> Iterator[Record]:
    """An agent reads a list from the top and stops at the one they use. Our log holds each list in that order."""
    used_in = None
    for record in records:
        row = record.value
        if not is_our_line(row):
            yield record
        elif row.get(RATING):
            continue
        elif row["event"] == used_in and identifier(row.get("rank")) != "0":
            reader.counts["suggestions below the one used dropped"] += 1
        else:
            used_in = row["event"] if truth(row.get("used")) else None
            yield record


class Feedback:
    """Reads a table of suggestions shown and clicked."""

    def __init__(self, header: Sequence[str], where: str, reader: Reader, good_is_gold: bool = False) -> None:
        self._reader = reader
        self._good_is_gold = good_is_gold
        self._columns = {
            purpose: reader.column(header, purpose, where) for purpose in (*_NEEDED, "sent", "conversation")
        }
        if reader.options.splits_by_date:
            self._columns["time"] = next(iter(reader.matches(header, "time")), None)
        used = {*self._columns.values(), *customer_keys(tuple(header), reader.options.columns.customer)}
        reader.note_unused(name for name in header if name.strip() and name not in used)
        reader.applied.add("rating_scale")

    @property
    def layout(self) -> str:
        return (
            f"logged feedback ({', '.join(f'{purpose}: {name!r}' for purpose, name in self._columns.items() if name)})"
        )

    def _context(self, value: Any, where: str) -> tuple[Message, ...]:
        value = unpacked(value, where)
        if isinstance(value, list):
            return parse_messages(value, where, self._reader)
        text, _ = own_words(USER, cell_text(value, where), self._reader)
        return (Message(USER, text),) if text.strip() else ()

    def _suggestion(self, value: Any, where: str, is_our_log: bool) -> str:
        if isinstance(value, str) and value.startswith('{"role"') and not is_our_log:
            value = parse_json(value, where)
        if not isinstance(value, dict | list):
            return own_words(ASSISTANT, cell_text(value, where), self._reader)[0]
        messages = parse_messages([value] if isinstance(value, dict) else value, where, self._reader)
        return "\n".join(message.content for message in messages if message.role == ASSISTANT)

    def _reward(self, value: Any, where: str) -> float | None:
        """None if the outcome has not come."""
        scale = self._reader.options.rating_scale
        score = outcome_number(value, where, scale)
        if score is None:
            return None
        if score.kind == "word":
            return score.number
        if score.may_be_thousands and scale:
            raise unclear_point(value, where)
        number = score.number
        worst, best = scale or (0, 1)
        reward = (number - worst) / (best - worst)
        if not 0 <= reward <= 1:
            raise UserError(
                f"{where}: the outcome {number:g} lies outside {worst:g} to {best:g}. Give the worst and best ratings, "
                "such as data.rating_scale=[1,5]."
            )
        return reward

    def _turn(self, record: Record, file: str) -> tuple[str, Dialogue] | None:
        """A row's conversation, and its context and reply. None if it says nothing that can be used."""
        row, where = record.value, record.where
        if not isinstance(row, dict) or self._columns["context"] not in row:
            raise UserError(f"{where}: expected {', '.join(repr(self._columns[purpose]) for purpose in _NEEDED)}.")
        cells = {purpose: row.get(name) for purpose, name in self._columns.items()}
        is_our_log = is_our_line(row)
        text = self._suggestion(cells["suggestion"], where, is_our_log)
        sent, _ = own_words(ASSISTANT, cell_text(cells["sent"], where), self._reader)
        reward = self._reward(cells["reward"], where) if text.strip() else None
        judged = reward is not None
        if judged and BLANK in text:  # a model must not learn to write blanks; what was sent has them filled
            text = sent
            judged = bool(sent.strip() and reward)
            self._reader.counts["suggestions with blanks dropped"] += not judged
        elif not judged and (text.strip() or not sent.strip()):
            self._reader.counts[f"suggestions with no {'outcome' if text.strip() else 'text'} dropped"] += 1
        if not judged and not sent.strip():
            return None
        shown = [{"text": text, "reward": reward, **given_scores(row.get("scores"))}] if judged else []
        reply = Message(ASSISTANT, sent, {SHOWN: shown})
        if not sent.strip():
            reply = Message(ASSISTANT, text, {SHOWN: shown, UNSENT: True})
        name = exact_id(cells["conversation"], where)
        context = self._context(cells["context"], where)
        if is_exported(row):
            context = as_context(context)
        if self._columns.get("time"):
            reply.extra["time"] = cells["time"]
        fields = flattened(row[FIELDS]) if is_our_log and isinstance(row.get(FIELDS), dict) else {}
        fields |= customer_field(row | fields, self._reader)
        return name, Dialogue(name or record.name or f"{file}:{record.number}", (*context, reply), fields)

    def dialogues(self, records: Iterable[Record], file: str) -> Iterator[Dialogue]:
        """Suggestions for one turn share a dialogue, and a conversation's messages count once however often logged."""
        turns: dict[tuple[str, tuple[tuple[str, str], ...], str], Dialogue] = {}
        read = _without_unread(records, self._reader)
        for name, row in filter(None, self._reader.each(read, lambda record: self._turn(record, file))):
            *context, reply = row.messages
            sent = "" if UNSENT in reply.extra else reply.content
            known = turns.setdefault((name, tuple((m.role, m.content) for m in context), sent), row)
            if known is not row:
                known.messages[-1].extra[SHOWN].extend(reply.extra[SHOWN])
        is_labelled = plain(self._columns["reward"] or "") in LABEL_COLUMNS
        if self._good_is_gold or (is_labelled and not any(dialogue.agent_turns for dialogue in turns.values())):
            turns = {key: _with_good_reply_as_gold(dialogue) for key, dialogue in turns.items()}
        seen: set[str] = set()
        for (name, _, _), dialogue in turns.items():
            # With no conversation id, an equal opening is the only sign of the same conversation.
            opening = next((m.content for m in dialogue.messages if m.role == USER), "")
            prefix = name
            messages = []
            for message in dialogue.messages:
                prefix = fingerprint(prefix, message.role, message.content, UNSENT in message.extra)
                messages.append(replace(message, extra=message.extra | ({REPEATED: True} if prefix in seen else {})))
                seen.add(prefix)
            messages[0].extra[GROUP] = fingerprint(name or opening)
            yield replace(dialogue, messages=tuple(messages))


def _with_good_reply_as_gold(dialogue: Dialogue) -> Dialogue:
    """A labelled set says nothing of what was sent, and a base model needs something to learn from."""
    shown = dialogue.messages[-1].extra[SHOWN]
    good = [reply["text"] for reply in shown if reply["reward"] == 1]
    if not good:
        return dialogue
    return replace(dialogue, messages=(*dialogue.messages[:-1], Message(ASSISTANT, good[0], {SHOWN: shown})))
