"""`offrl prune`: removing what a run's job no longer uses."""

from collections import defaultdict

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.lease import lease
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.stage import RUN, StageFolder
from offrl.pipeline.leftovers import Leftover, leftovers, usage_of


def remove_from_run(run: Folder, paths: list[str]) -> None:
    """Removes paths. A stage that loses some shards drops them from its manifest, and so stays whole."""
    shards = defaultdict(list)
    for path in paths:
        folder, _, name = path.rpartition("/")
        if name.endswith(".parquet") and folder.rpartition("/")[0].endswith("stages"):
            shards[folder].append(name)
    for folder, names in shards.items():
        StageFolder("", run / folder).withdraw(names)
    for path in paths:
        run.remove(path)


def prune(run: Folder, dry_run: bool = False) -> list[Leftover]:
    if not run.has(RUN):
        raise UserError(f"{run} is not a run folder.")
    if dry_run:
        return leftovers(run)
    with lease(run):
        found = leftovers(run)
        remove_from_run(run, [leftover.path for leftover in found])
        run_file = RunFile.read(run)
        used = usage_of(run).models
        run_file.models = {label: origin for label, origin in run_file.models.items() if label in used}
        run_file.write(run)
    return found
