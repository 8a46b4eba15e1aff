"""From a job file and KEY=VALUE overrides to a checked job."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from offrl.config.job import KINDS, AnyJob, Corpus, Job, Regeneration, Selection
from offrl.config.parts import Compute
from offrl.config.section import Section, suggestion
from offrl.errors import UserError
from offrl.redaction import redacted

_LITERAL = ("out", "model", "data.path", "data.key", "data.sheet", "data.agent", "clean.region", "reward.encoder")
_MOST_VALUES = 100_000
_CHAT_FILES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet", ".gz")
_TASKS: dict[str, Any] = {"train": Job, "select": Selection, "generate": Regeneration}
S = TypeVar("S", bound=Section)
J = TypeVar("J", bound=Job | Selection | Regeneration)


class _Loader(yaml.SafeLoader):
    """YAML lets the last of two equal keys win, which would silently drop a method."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases of aliases let a few lines stand for billions of values."""
        waiting = [node]
        for _ in range(_MOST_VALUES):
            if not waiting:
                return super().construct_document(node)
            current = waiting.pop()
            if isinstance(current, yaml.MappingNode):
                waiting += [part for pair in current.value for part in pair]
            elif isinstance(current, yaml.SequenceNode):
                waiting += current.value
            if len(waiting) > _MOST_VALUES:
                break
        raise yaml.MarkedYAMLError(None, None, f"it holds more than the limit of {_MOST_VALUES:,} values")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"the key `{key.value}` is given twice", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not YAML text: {str(error).splitlines()[0]}") from error


def _assign(job: dict[str, Any], path: str, value: Any) -> None:
    *parents, last = path.split(".", 1) if path.startswith("sweep.") else path.split(".")
    for key in parents:
        if not isinstance(job.get(key), dict | None):
            raise UserError(f"{path}: `{key}` holds a plain value here, so set it whole.")
        job[key] = dict(job.get(key) or {})
        job = job[key]
    job[last] = value


def _override(job: dict[str, Any], assignment: str) -> None:
    path, equals, text = assignment.partition("=")
    if not equals or not path:
        raise UserError(f"`{assignment}` is not KEY=VALUE, such as base.epochs=2.")
    # A folder may be called 2025 or "a: b".
    literal = path in _LITERAL or path.startswith(("data.columns.", "clean.patterns."))
    value = text if literal else _parse(text, assignment)
    if path == "data.agent":  # so that 007 and No stay names
        value = [name.strip().strip("\"'") for name in text.strip("[]").split(",")]
    _assign(job, path, value)


def checked(section: type[S], given: Any, origin: str) -> S:
    try:
        return section.model_validate(given)
    except ValidationError as error:
        # A misspelt key also makes the right one go missing; the misspelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] == "missing")
        place = [str(part) for part in fault["loc"]]
        if place[:1] == ["methods"] and len(place) > 2 and place[2] in KINDS:
            del place[2]
        if fault["type"] == "value_error":
            reason = str(fault["ctx"]["error"])
        elif fault["type"] == "missing":
            reason = "this key is required."
        elif fault["type"] in ("model_type", "model_attributes_type", "dict_type"):
            reason = f"expected keys and values, not {fault['input']!r:.60}."
        else:
            reason = f"{fault['msg'].replace('Input should', 'must')}, not {fault['input']!r:.60}."
        raise UserError(": ".join(filter(None, [origin, ".".join(place), reason]))) from error


def load_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> AnyJob:
    if isinstance(source, Mapping):
        origin = "job"
        given = copy.deepcopy(dict(source))
    else:
        origin = os.fspath(source)
        if Path(source).suffix.lower() in _CHAT_FILES:
            raise UserError(f"{origin} looks like chats, not a job file. `offrl init {origin}` writes a job for them.")
        try:
            given = _parse(Path(source).read_bytes(), origin)
        except OSError as error:
            raise UserError(f"Cannot read the job file {origin}: {error.strerror}.") from error
        if not isinstance(given, dict):
            raise UserError(f"{origin} is not a job file: it should hold keys such as `out` and `data`.")
    for assignment in overrides:
        _override(given, assignment)
    task = given.get("task", "train")
    if task not in list(_TASKS):
        raise UserError(f"{origin}: task: unknown task `{task}`. {suggestion(task, list(_TASKS))}")
    job: AnyJob = checked(_TASKS[task], given, origin)
    return job


def as_given(job: AnyJob) -> dict[str, Any]:
    """The job as plain values that load to an equal job."""
    given = job.model_dump(mode="json")
    if isinstance(job, Regeneration):  # what is left out comes from the model's metadata
        given["reward"] = job.reward.model_dump(mode="json", exclude_unset=True)
    for path, _, key in job.sizes_left_out():
        del reduce(getitem, path.split("."), given)[key]
    return given


def varied(job: J, changes: Mapping[str, Any], origin: str) -> J:
    """The job with a new value at each dotted key."""
    given = as_given(job)
    for path, value in changes.items():
        _assign(given, path, value)
    return checked(type(job), given, origin)


def sweep_changes(job: Job | Selection) -> list[dict[str, Any]]:
    """For each point of the job's sweep, the values that it sets."""
    if not job.sweep:
        return []
    return [dict(zip(job.sweep, values, strict=True)) for values in product(*job.sweep.values())]


def load_compute(overrides: Sequence[str]) -> Compute:
    """For a command that takes only the keys of `compute`."""
    given: dict[str, Any] = {}
    for assignment in overrides:
        _override(given, assignment.removeprefix("compute."))
    return checked(Compute, given, "compute")


def load_corpus(path: str, overrides: Sequence[str]) -> Corpus:
    """For commands that take DATA. A key may leave out its `data.`."""
    given: dict[str, Any] = {"data": {"path": path}}
    for assignment in overrides:
        _override(
            given, assignment if re.split(r"[.=]", assignment)[0] in Corpus.model_fields else f"data.{assignment}"
        )
    return checked(Corpus, given, "")


def dump_job(job: Job | Selection) -> str:
    content = job.model_dump(mode="json")
    reward = content.get("reward", {})
    places = [
        (content.get("grounding"), "articles"),
        (content["evaluate"], "replay"),
        (reward.get("outcome"), "table"),
        (reward.get("judge"), "url"),
        (content["data"], "path"),
        (content["data"], "mirror"),
    ]
    for section, key in places:
        if section and section.get(key):
            section[key] = redacted(section[key])
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
