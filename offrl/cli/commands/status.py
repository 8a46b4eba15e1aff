"""`offrl status RUN`: how far a run or a dataset has come, from its folder alone."""

import time
from datetime import timedelta
from typing import Any

from offrl.core.storage.folder import Folder
from offrl.core.storage.lease import is_held
from offrl.core.storage.run_file import PLAN, PROGRESS, RunFile
from offrl.core.storage.stage import MANIFEST, RUN, StageFolder, read_versioned
from offrl.data.dataset import StoredCandidates
from offrl.evaluation.turns import RESULTS

_FIGURES = ("loss", "validation_loss", "validation_reward", "start_reward", "validation_words", "validation_distinct")


def is_run(place: str) -> bool:
    folder = Folder.at(place)
    return folder.is_folder() and bool(folder.has(RUN) or StoredCandidates.at(place))


def _state(folder: Folder, is_finished: bool) -> str:
    if is_held(folder):
        return f"{folder} is running."
    return f"{folder} is finished." if is_finished else f"{folder} has stopped. The same command resumes it."


def _stage_line(stage: dict[str, Any]) -> tuple[bool, str]:
    store = StageFolder(stage["title"], Folder(stage["folder"]))
    files = store.manifest()["files"] if store.folder.has(MANIFEST) else None
    is_done = files is not None and (not stage["shard"] or stage["shard"] in files)
    line = f"{'done' if is_done else 'left':<6}{store.title}"
    for last in store.history()[-1:]:
        figures = ", ".join(f"{name} {last[name]:.3g}" for name in _FIGURES if name in last)
        line += f": {last['epoch']} of {stage['epochs']}, {figures}"
    return is_done, line


def _of_dataset(dataset: StoredCandidates) -> str:
    manifest = dataset.manifest()
    done, read = (len((dataset.folder / part).sizes()) for part in ("candidates", "dialogues"))
    return f"{_state(dataset.folder, manifest['complete'])}\n{done:,} of the {read:,} shards read have their replies."


def describe_status(place: str) -> str:
    if dataset := StoredCandidates.at(place):
        return _of_dataset(dataset)
    run = Folder.at(place)
    is_finished = RunFile.read(run).usage is not None and run.has(RESULTS)
    lines = [_state(run, is_finished)]
    if run.has(PLAN):
        stages = list(map(_stage_line, read_versioned(run, PLAN)["stages"]))
        lines += [line for _, line in stages]
        lines.append(f"{sum(is_done for is_done, _ in stages)} of {len(stages)} stages are done.")
    if is_finished:
        lines.append(read_versioned(run, RESULTS)["verdict"]["text"])
    elif run.has(PROGRESS):
        last = read_versioned(run, PROGRESS)
        lines.append(f"{timedelta(seconds=round(max(0, time.time() - last['time'])))} ago, {last['line']}")
    return "\n".join(lines)
