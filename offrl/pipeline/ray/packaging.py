"""What goes to a cluster with a job: the job file, the user's own modules, and small local data."""

import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from offrl.core.config.loading import checked
from offrl.core.config.macros import MacroList
from offrl.core.errors import UserError
from offrl.core.redaction import NAMED
from offrl.core.storage.stage import RUN
from offrl.core.user_code import user_function
from offrl.data.dataset import StoredCandidates
from offrl.data.files import sources
from offrl.pipeline.job import AnyJob, Job, Regeneration, Selection
from offrl.pipeline.job_file import as_given, sweep_changes, varied
from offrl.pipeline.ray.startup import SUBMISSION
from offrl.pipeline.settings import rule_for
from offrl.rewards.functions import RewardFunction

_MOST_BYTES = 64 << 20
_MOST_ARCHIVE_BYTES = 99 << 20
"""Ray's dashboard takes a request of up to 100 MiB."""
_DATA = "offrl-data"
_MAYBE_PATHS = (
    "model",
    "teacher.model",
    "reward.encoder",
    "reward.bleurt",
    "evaluate.perplexity",
    "evaluate.live",
    "selector.model",
    "selector.trained",
    "tracker.model",
    "tracker.slots",
)
_SIDE_FILES = ("suggest.macros", "grounding.articles", "reward.outcome.table")
JOB_FILE = "offrl-job.yaml"


@dataclass(frozen=True)
class Package:
    """A job and the files that travel with it to a cluster."""

    archive: Path | None
    """A zip file. From a folder, Ray would leave out whatever its ignore rules match."""
    variables: dict[str, str]
    out: str


def _own_modules(job: AnyJob, roots: list[Path]) -> dict[str, Path]:
    """Finds the user's own modules that the reward functions and the retriever need."""
    if isinstance(job, Selection):
        return {}
    jobs: list[Job | Regeneration] = [job]
    if isinstance(job, Job):
        jobs += [varied(job, changes, "sweep") for changes in sweep_changes(job)]
    folders = tuple(map(str, roots))
    names = {name for each in jobs if each.reward for name in rule_for(each.reward).functions}
    functions = [RewardFunction(name, folders) for name in names]
    retrievers = {each.grounding.retriever for each in jobs if each.grounding.retriever}
    if not functions and not retrievers:
        return {}
    for name in retrievers:
        with suppress(UserError):  # it may be installed on the cluster alone
            user_function(name, folders, "retriever")
    # A reward's sources include what it imports only when it is called.
    modules = [module for function in functions for module in function.sources().items()]
    modules += [(name, Path(getattr(module, "__file__", None) or "")) for name, module in list(sys.modules.items())]
    files = {}
    for name, path in modules:
        inner = name.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")
        if name.split(".")[0] != "offrl" and any(path == root / inner for root in roots):
            files[inner] = path
    return files


def _extra_files(paths: Sequence[Path]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"--with: {path} does not exist.")
        found = filter(Path.is_file, path.resolve().rglob("*")) if path.is_dir() else [path.resolve()]
        root = Path.cwd() if path.resolve().is_relative_to(Path.cwd()) else path.resolve().parent
        files |= {str(each.relative_to(root)): each for each in found}
    return files


def _data_files(place: str, folder: str) -> dict[str, Path]:
    """The chat files to ship: none if they are not on this machine, or are too large."""
    if "://" in place or StoredCandidates.at(place) or Path(place, RUN).expanduser().exists():
        return {}
    try:
        found = [file for source in sources(place) for file in (source, *source.continued)]
        files = {f"{folder}/{file.name}": Path(file.uri).expanduser() for file in found}
    except UserError:
        if Path(place).is_absolute():  # it may be on the cluster's disks
            return {}
        raise
    if (schema := Path(place, "schema.json").expanduser()).is_file():
        files[f"{folder}/{schema.name}"] = schema
    return files if sum(path.stat().st_size for path in files.values()) <= _MOST_BYTES else {}


def _shipped_chats(places: Sequence[str], section: dict[str, Any]) -> dict[str, Path]:
    """Finds the chat files to ship, and points the job's `data` at their copies."""
    shipped: dict[str, Path] = {}
    paths = list(places)
    for index, place in enumerate(places):
        folder = f"{_DATA}/{index + 1}" if len(places) > 1 else _DATA
        if files := _data_files(place, folder):
            paths[index] = next(iter(files)) if Path(place).expanduser().is_file() else folder
            shipped |= files
    if paths:
        section["path"] = paths if len(paths) > 1 else paths[0]
    return shipped


def _section(job: dict[str, Any], path: Sequence[str]) -> dict[str, Any]:
    """The section at a path, or an empty one if the job leaves it out or gives `none`."""
    return reduce(lambda outer, part: outer[part] if isinstance(outer.get(part), dict) else {}, path, job)


def _side_files(job: dict[str, Any]) -> dict[str, Path]:
    """Finds small local files of macros, articles and outcomes, and points the job at their shipped copies."""
    files = {}
    for key in _SIDE_FILES:
        *parents, name = key.split(".")
        section = _section(job, parents)
        path = Path(section.get(name) or "").expanduser()
        if path.is_file() and path.stat().st_size <= _MOST_BYTES:
            section[name] = f"offrl-{name}/{path.name}"
            files[section[name]] = path
    return files


def _places(job: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yields each path's key in the job, with the section and name that hold it."""
    yield "out", job, "out"
    paths = job["data"].get("path") or []
    holders: list[Any] = [(job["data"], "path")] if isinstance(paths, str) else [(paths, n) for n in range(len(paths))]
    for section, name in holders:
        if section[name].split("/")[0] != _DATA:
            yield f"data.path (too large to ship, at over {_MOST_BYTES >> 20} MB, or a dataset)", section, name
    yield from (("reuse", job["reuse"], index) for index in range(len(job.get("reuse", ()))))
    rows = [f"evaluate.models.{label}.model" for label in _section(job, ["evaluate", "models"])]
    for key in (*_MAYBE_PATHS, *rows):
        *parents, name = key.split(".")
        section = _section(job, parents)
        is_here = section.get(name) and Path(section[name]).expanduser().exists()  # otherwise a hub's name
        if is_here and not section.get("endpoint"):
            yield key, section, name


def _check_swept_paths(job: Job | Selection) -> None:
    for key in ("data.path", *_MAYBE_PATHS):
        for value in map(str, job.sweep.get(key, ())):
            if not Path(value).is_absolute() and Path(value).expanduser().exists():
                raise UserError(f"sweep.{key}: {value} is not shipped. Give a URI, or a whole path that nodes share.")


def _zip(archive: Path, files: dict[str, Path], job: dict[str, Any]) -> None:
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for name, path in files.items():
            zipped.write(path, name)
        zipped.writestr(JOB_FILE, yaml.safe_dump(job, sort_keys=False))
    size = archive.stat().st_size
    if size > _MOST_ARCHIVE_BYTES:
        raise UserError(
            f"The chats and the --with files come to {size >> 20} MB zipped, and Ray takes "
            f"{_MOST_ARCHIVE_BYTES >> 20} MB. Give data.path as a URI."
        )


def passed_on(names: Sequence[str]) -> dict[str, str]:
    """The variables that carry those of `names` to a job, whose output will then hide their values."""
    if missing := [name for name in names if name not in os.environ]:
        raise UserError(f"--env takes the name of a variable set here, which {missing[0].split('=')[0]} is not.")
    return {name: os.environ[name] for name in names} | {NAMED: ",".join(names)}


@contextmanager
def package(job: AnyJob, source: str, extras: Sequence[Path], passed: Sequence[str]) -> Iterator[Package]:
    """Zips the job with its files. `passed` names variables. Keep it open until the cluster checks its paths."""
    variables = passed_on(passed)
    if not isinstance(job, Regeneration):
        _check_swept_paths(job)
    given = as_given(job)
    data = _shipped_chats(job.data.paths, given["data"])
    own = _own_modules(job, [Path.cwd(), Path(source).resolve().parent]) | _extra_files(extras)
    if isinstance(job, Job) and job.suggest.macros:
        checked(MacroList, {"macros": job.suggest.macros}, "suggest")
    if sum(path.stat().st_size for path in own.values()) > _MOST_BYTES:
        raise UserError(f"--with: the files are larger than the limit of {_MOST_BYTES >> 20} MB.")
    side_files = _side_files(given)
    client = {"version": version("offrl")}
    with ExitStack() as stack:
        for key, section, name in _places(given):
            if "://" not in section[name] and not Path(section[name]).is_absolute():
                section[name] = os.path.abspath(os.path.expanduser(section[name]))
                if "witness" not in client:  # by which the driver can tell that it sees this very disk
                    witness = stack.enter_context(tempfile.NamedTemporaryFile(dir=Path.cwd(), prefix=".offrl-"))
                    client |= {"witness": witness.name, "relative": f"{key}: {section[name]}"}
        archive = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="offrl-")), "job.zip")
        _zip(archive, own | side_files | data, given)
        yield Package(archive, variables | {SUBMISSION: json.dumps(client)}, given["out"])
