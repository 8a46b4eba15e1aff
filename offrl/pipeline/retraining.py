"""The job that makes a live model's successor: the job that made it, on its chats and its log."""

from typing import Any

from offrl.core.config.labels import BASE
from offrl.core.config.loading import parse_yaml
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.data.formats.times import parse_time
from offrl.data.grounding.grounder import GROUNDING_FOLDER
from offrl.evaluation.online.served_log import served_turns
from offrl.evaluation.report.labels import bears_on
from offrl.models.metadata import ModelMetadata
from offrl.models.sources import run_of
from offrl.pipeline.inheritance import cleaning_section
from offrl.pipeline.job import Job
from offrl.pipeline.job_file import JOB, as_given, as_stored, read_job
from offrl.training.methods.registry import spec_of

_FEWEST_CONVERSATIONS = 10


def _first_job(run: Folder, live: Folder) -> Job:
    if not run.has(JOB):
        raise UserError(f"{live} is not in its run, which holds its job and its chats. Name that with --run.")
    job = read_job(as_stored(parse_yaml(run.read(JOB), f"{run}/{JOB}")))
    if not isinstance(job, Job):
        raise UserError(f"{run} trained no model that writes replies.")
    return job


def _label(job: Job, live: Folder) -> str:
    """By the model's folder, or for a copy by its method."""
    kinds = {BASE: BASE} | {label: spec_of(method).kind for label, method in job.methods.items()}
    labels = [label for label, kind in kinds.items() if kind == ModelMetadata.of_writer(live).method]
    name = live.uri.rpartition("/")[2].partition(".")[0]
    if name in labels or len(labels) == 1:
        return name if name in labels else labels[0]
    raise UserError(f"{live} must have the name of one of its run's models: {', '.join(labels or kinds)}.")


def _newest_from(log: str, share: float) -> str:
    """When the newest share of the log's conversations began."""
    began: dict[str, Any] = {}
    for turn in served_turns(log):
        time = parse_time(turn.row["time"])
        began[turn.row["conversation"]] = min(time, began.get(turn.row["conversation"], time))
    if len(began) < _FEWEST_CONVERSATIONS:
        raise UserError(f"{log} has {len(began)} conversation(s), and retraining needs {_FEWEST_CONVERSATIONS}.")
    return str(sorted(began.values())[-max(1, round(share * len(began)))].isoformat())


def next_job(model: str, log: str, out: str, hold_out: float, run: str | None = None) -> tuple[dict[str, Any], str]:
    """The job, and the label of the model that would replace the live one."""
    live = Folder.at(model)
    metadata = ModelMetadata.of_writer(live)
    home = Folder.at(run) if run else run_of(live)
    first = _first_job(home, live)
    if Folder.at(out) == home:
        raise UserError("--out is the live model's own run, which this would replace. Choose another.")
    label = _label(first, live)
    job = as_given(first)
    job |= {"out": out, "reuse": [home.uri], "seeds": None, "tracker": None}
    job["data"] = {"path": [home.uri, log], "test_from": _newest_from(log, hold_out)}
    job["data"] |= first.data.model_dump(include={"dev_share", "shard_size"})
    job["clean"] = cleaning_section(metadata)
    if first.grounding.articles and live.has(GROUNDING_FOLDER):
        job["grounding"]["articles"] = live.uri
    job["methods"] = {name: settings for name, settings in job["methods"].items() if name == label}
    job["sweep"] = {key: values for key, values in job["sweep"].items() if bears_on(key, label)}
    if job["search"] and job["methods"]:
        job["search"]["space"] = {name: space for name, space in job["search"]["space"].items() if name == label}
    else:
        job["search"] = None
    job["suggest"]["models"] = [label] if first.reward.encoder else []
    job["evaluate"] |= {"split": "test", "live": live.uri, "replay": log}
    job["evaluate"] |= {"models": {}, "rankers": [], "typing": [], "words": False}
    return job, label
