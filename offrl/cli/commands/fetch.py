"""Copying a run's report and models from wherever it is stored."""

from collections.abc import Sequence

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.stage import RUN, write_versioned
from offrl.models.metadata import METADATA

_MARK = "fetched.json"
_RESULTS = ("job.yaml", "results.json", "report.html", "turns.parquet")


def fetch(run: Folder, target: Folder, labels: Sequence[str] | None) -> list[str]:
    """Copies the report and the models in `labels`, or all of them. Returns the labels that were copied."""
    if not run.has(RUN):
        raise UserError(f"{run} is not a run folder.")
    if not run.has("results.json"):
        raise UserError(f"The run in {run} has not finished.")
    if not target.has(_MARK) and (taken := {*_RESULTS, "models", "figures", "tables"} & set(target.children())):
        raise UserError(f"{target}/{min(taken)} would be overwritten. Choose another --to.")
    run_file = RunFile.read(run)
    known = [label for label in run_file.models if not run_file.usage or label in run_file.usage.models]
    if unknown := [label for label in labels or () if label not in known]:
        raise UserError(f"{run} has no model {unknown[0]}. It has {', '.join(known)}.")
    write_versioned(target, _MARK, {"from": run.uri})
    chosen = known if labels is None else list(labels)
    for label in chosen:
        source = run / "models" / label
        copy = target / "models" / label
        copy.remove("")
        source.copy_to(copy, sorted(source.sizes(), key=METADATA.__eq__))  # a folder that has its metadata is whole
    for name in ("figures", "tables"):
        target.remove(name)
        (run / name).copy_to(target / name)
    for name in _RESULTS:
        target.remove(name)
    run.copy_to(target, list(filter(run.has, reversed(_RESULTS))))  # `offrl forget` removes those that quote chats
    return chosen
