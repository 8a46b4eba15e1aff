"""From YAML and KEY=VALUE overrides to checked settings, with errors that name the key."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from offrl.core.config.parts import Compute, Corpus
from offrl.core.config.section import Section
from offrl.core.errors import UserError

_LITERAL = ("out", "model", "data.path", "data.key", "data.sheet", "data.agent", "clean.region", "reward.encoder")
_SHORT_FOR = {"endpoint": "url", "teacher": "model"}
"""The key that plain text stands for, in place of these sections."""
_MOST_VALUES = 100_000
S = TypeVar("S", bound=Section)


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


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not YAML text: {str(error).splitlines()[0]}") from error


def assign(job: dict[str, Any], path: str, value: Any) -> None:
    *parents, last = path.split(".", 1) if path.startswith("sweep.") else path.split(".")
    for key in parents:
        if isinstance(job.get(key), str) and key in _SHORT_FOR:
            job[key] = {_SHORT_FOR[key]: job[key]}
        if not isinstance(job.get(key), dict | None):
            raise UserError(f"{path}: `{key}` holds a plain value here, so set it whole.")
        job[key] = dict(job.get(key) or {})
        job = job[key]
    if isinstance(value, str) and last in _SHORT_FOR and isinstance(job.get(last), dict):
        value = job[last] | {_SHORT_FOR[last]: value}
    job[last] = value


def override(job: dict[str, Any], assignment: str) -> None:
    path, equals, text = assignment.partition("=")
    if not equals or not path:
        raise UserError(f"`{assignment}` is not KEY=VALUE, such as base.epochs=2.")
    # A folder may be called 2025 or "a: b".
    is_prose = path.rpartition(".")[2] in ("system", "rubric") and not path.startswith(("data.", "sweep."))
    is_prose = is_prose and not text.startswith(("'", '"'))
    literal = is_prose or path in _LITERAL or path.startswith(("data.columns.", "clean.patterns."))
    value = text if literal else parse_yaml(text, assignment)
    is_list = path == "data.path" and re.fullmatch(r"\[[^][]*\]", text)
    if path == "data.agent" or is_list:  # so that 007 and No stay names
        value = [name.strip().strip("\"'") for name in text.strip("[]").split(",")]
    assign(job, path, value)


def checked(section: type[S], given: Any, origin: str) -> S:
    try:
        return section.model_validate(given)
    except ValidationError as error:
        # A misspelt key also makes the right one go missing; the misspelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] == "missing")
        place = [str(part) for part in fault["loc"]]
        if len(place) > 2 and place[0] in section.tagged:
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


def load_compute(overrides: Sequence[str]) -> Compute:
    """Reads the options of a command that takes only the keys of `compute`."""
    given: dict[str, Any] = {}
    for assignment in overrides:
        override(given, assignment.removeprefix("compute."))
    return checked(Compute, given, "compute")


def load_corpus(path: str, overrides: Sequence[str]) -> Corpus:
    """Reads the options of a command that takes DATA. A key may leave out its `data.`."""
    given: dict[str, Any] = {"data": {"path": path}}
    for assignment in overrides:
        override(given, assignment if re.split(r"[.=]", assignment)[0] in Corpus.model_fields else f"data.{assignment}")
    return checked(Corpus, given, "")
