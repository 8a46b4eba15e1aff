"""Response-selection corpora: Ubuntu V2's two tables, and the tab layout of Ubuntu V1, Douban and E-commerce.

A context with its labelled responses becomes one dialogue, whose last message holds them as logged suggestions.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.stage import fingerprint
from offrl.data import limits
from offrl.data.dialogue import ASSISTANT, GROUP, REPEATED, SHOWN, UNSENT, USER, Dialogue, Message
from offrl.data.files import Source
from offrl.data.formats.json_files import Record, bounded_lines
from offrl.data.formats.names import Reader, plain, truth

_PAIRS = {"context", "utterance", "label"}
_TRUTH = "groundtruthutterance"
_LABEL = re.compile(r"\s*[01](\.0)?\s*")
_SNIFFED = 1 << 16
Sample = tuple[int, tuple[tuple[str, str], ...], str, bool]
"""Its number in the file, the context's roles and texts, a response, and whether that is right."""


def is_ubuntu_table(names: Sequence[Any]) -> bool:
    found = {plain(str(name)) for name in names}
    return found >= _PAIRS or found >= {"context", _TRUTH}


def is_tabbed(source: Source, reader: Reader) -> bool:
    """Whether the file is tab-separated, with no header and a label first."""
    if source.suffix not in (".txt", ".tsv"):
        return False
    with source.text(reader.options.encoding) as text:
        label, tab, _ = text.read(_SNIFFED).lstrip().partition("\t")
    return bool(tab and _LABEL.fullmatch(label))


def _context(turns: Sequence[Sequence[str]]) -> tuple[tuple[str, str], ...]:
    """Speakers alternate, and the response answers the last."""
    spoken = [texts for turn in turns if (texts := [text.strip() for text in turn if text.strip()])]
    return tuple(
        ((ASSISTANT, USER)[(len(spoken) - index) % 2], text) for index, turn in enumerate(spoken) for text in turn
    )


def tabbed_rows(source: Source, reader: Reader) -> Iterator[Sample]:
    with source.text(reader.options.encoding) as text:
        for number, line in enumerate(bounded_lines(text, source.uri), 1):
            if not line.strip():
                continue
            label, *cells = line.rstrip("\r\n").split("\t")
            while len(cells) > 2 and not cells[-1].strip():  # a spreadsheet pads every row to the longest
                cells.pop()
            if _LABEL.fullmatch(label) and len(cells) > 1 and cells[-1].strip():
                yield number, _context([[cell] for cell in cells[:-1]]), cells[-1].strip(), float(label) == 1
            else:
                fault = "expected 0 or 1, the context's messages and a response, with tabs between"
                reader.bad_record(UserError(f"{source.uri}, line {number}: {fault}."), line)


def _response(cell: Any) -> str:
    return " ".join(("" if cell is None else str(cell)).replace("__eou__", " ").replace("__eot__", " ").split())


def ubuntu_rows(records: Iterable[Record], reader: Reader) -> Iterator[Sample]:
    for where, number, row, *_ in records:
        cells = {plain(name): cell for name, cell in row.items()} if isinstance(row, dict) else {}
        if "context" not in cells:
            reader.bad_record(UserError(f"{where}: the row lacks a context."), row)
            continue
        labels: dict[str, bool | None] = {"utterance": truth(cells.get("label"))}
        if _TRUTH in cells:
            labels = {name: name == _TRUTH for name in [_TRUTH, *cells] if name.startswith(("distractor", _TRUTH))}
        short = not all(_response(cells.get(name)) for name in labels)
        if short or None in labels.values():
            fault = "the row lacks a response" if short else f"the label {cells.get('label') or ''!r:.40} is not 0 or 1"
            reader.bad_record(UserError(f"{where}: {fault}."), row)
            continue
        context = _context([turn.split("__eou__") for turn in str(cells["context"] or "").split("__eot__")])
        yield from ((number, context, _response(cells[name]), bool(label)) for name, label in labels.items())


def grouped(rows: Iterable[Sample], source: Source, reader: Reader, by_sample: bool = False) -> Iterator[Dialogue]:
    """Neighbouring rows with one context make a group, unless each row of the file is one."""
    for (context, _), found in groupby(rows, lambda row: (row[1], by_sample and row[0])):
        group = list(found)
        if not context:
            reader.counts["groups with an empty context dropped"] += 1
            continue
        where = f"{source.uri}, line {group[0][0]}"
        limits.check_messages(len(context), where)
        for text in (*(text for _, text in context), *(row[2] for row in group)):
            limits.checked_text(text, f"{where}: a message")
        right = next((text for _, _, text, label in group if label), None)
        shown = {SHOWN: [{"text": text, "reward": float(label)} for _, _, text, label in group]}
        messages = [Message(role, text, {REPEATED: True}) for role, text in context]
        messages[0].extra[GROUP] = fingerprint(context)
        last = Message(ASSISTANT, right, shown) if right else Message(ASSISTANT, group[0][2], shown | {UNSENT: True})
        yield Dialogue(f"{source.name}:{group[0][0]}", (*messages, last))


def ubuntu_dialogues(
    header: list[str], records: Iterable[Record], source: Source, reader: Reader
) -> Iterator[Dialogue]:
    return grouped(ubuntu_rows(records, reader), source, reader, _TRUTH in map(plain, header))
