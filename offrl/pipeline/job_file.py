"""Loading a job from its file and overrides, varying it, and writing it back."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

import yaml

from offrl.core.config.loading import assign, checked, override, parse_yaml
from offrl.core.config.section import suggestion
from offrl.core.errors import UserError
from offrl.core.redaction import redacted
from offrl.core.storage.stage import RUN
from offrl.pipeline.inheritance import inherited_settings
from offrl.pipeline.job import AnyJob, Job, Regeneration, Selection
from offrl.rewards.encoders import threshold_for_raw_scores
from offrl.training.methods.registry import METHODS

JOB = "job.yaml"
"""In a run folder."""
_CHAT_FILES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet", ".gz")
_INHERITED = ("clean", "context", "grounding")
_TASKS: dict[str, Any] = {"train": Job, "select": Selection, "generate": Regeneration}
J = TypeVar("J", bound=Job | Selection | Regeneration)


def load_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> AnyJob:
    """Reads a job, and adds what follows from the model that it starts from, and from its encoder."""
    job = read_job(source, overrides)
    inherited = inherited_settings(job) if isinstance(job, Job) else {}
    reward = None if isinstance(job, Selection) else job.reward
    if reward and (threshold := threshold_for_raw_scores(reward)):
        inherited["reward.threshold"] = threshold
    return varied(job, inherited, "The model's own settings") if inherited else job


def read_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> AnyJob:
    """Reads and checks a job, without opening any of the folders that it names."""
    if isinstance(source, Mapping):
        origin = "job"
        given = copy.deepcopy(dict(source))
    else:
        origin = os.fspath(source)
        if Path(source).suffix.lower() in _CHAT_FILES:
            raise UserError(f"{origin} looks like chats, not a job file. `offrl init {origin}` writes a job for them.")
        try:
            given = parse_yaml(Path(source).read_bytes(), origin)
        except OSError as error:
            raise UserError(f"Cannot read the job file {origin}: {error.strerror}.") from error
        if not isinstance(given, dict):
            raise UserError(f"{origin} is not a job file: it should hold keys such as `out` and `data`.")
        if Path(source).name == JOB and Path(source).with_name(RUN).exists():
            given = as_stored(given)
    for assignment in overrides:
        override(given, assignment)
    task = given.get("task", "train")
    if task not in list(_TASKS):
        raise UserError(f"{origin}: task: unknown task `{task}`. {suggestion(task, list(_TASKS))}")
    job: AnyJob = checked(_TASKS[task], given, origin)
    return job


def as_stored(given: dict[str, Any]) -> dict[str, Any]:
    """A run's own job file spells out every key. One from before `gold` existed trained on the gold replies."""
    methods = given.get("methods")
    for method in methods.values() if isinstance(methods, dict) else ():
        spec = METHODS.get(str(method.get("kind"))) if isinstance(method, dict) else None
        if spec and "gold" in spec.settings.model_fields:
            method.setdefault("gold", None)
    return given


def as_given(job: AnyJob) -> dict[str, Any]:
    """The job as plain values that load to an equal job."""
    if isinstance(job, Regeneration):  # what is left out follows the model
        return job.model_dump(mode="json", exclude_unset=True)
    given = job.model_dump(mode="json")
    if isinstance(job, Job):  # what is left out may be inherited
        given |= {name: getattr(job, name).model_dump(mode="json", exclude_unset=True) for name in _INHERITED}
    if isinstance(job, Job) and not job.reward.has_threshold:  # or the default would pass for a choice
        del given["reward"]["threshold"]
    for path, _, key in job.sizes_left_out():
        del reduce(getitem, path.split("."), given)[key]
    return given


def varied(job: J, changes: Mapping[str, Any], origin: str) -> J:
    given = as_given(job)
    for path, value in changes.items():
        assign(given, path, value)
    return checked(type(job), given, origin)


def sweep_changes(job: Job | Selection) -> list[dict[str, Any]]:
    """The values that each point of the job's sweep sets."""
    if not job.sweep:
        return []
    return [dict(zip(job.sweep, values, strict=True)) for values in product(*job.sweep.values())]


def dump_job(job: Job | Selection) -> str:
    content = job.model_dump(mode="json")
    reward = content.get("reward", {})
    if isinstance(job, Job) and not job.reward.has_threshold:
        del reward["threshold"]
    writers = [content.get("teacher"), *content["evaluate"].get("models", {}).values()]
    places = [
        *((writer["endpoint"], "url") for writer in writers if writer),
        (content.get("grounding"), "articles"),
        (content["evaluate"], "replay"),
        (reward.get("outcome"), "table"),
        (reward.get("judge"), "url"),
        (content["data"], "path"),
        (content["data"], "mirror"),
    ]
    for section, key in places:
        if section and section.get(key):
            given = section[key]
            section[key] = redacted(given) if isinstance(given, str) else list(map(redacted, given))
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
