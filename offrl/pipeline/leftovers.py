"""What a run folder holds that its job no longer uses."""

from dataclasses import dataclass

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile, Usage
from offrl.core.storage.stage import RUN


@dataclass(frozen=True)
class Leftover:
    """A file or a folder, by its path within the run."""

    path: str
    size: int


def usage_of(run: Folder) -> Usage:
    usage = RunFile.read(run).usage
    if usage is None:
        raise UserError(f"{run} does not record what it uses. Run its job to the end first, which repeats no training.")
    return usage


def _unused_part(name: str, own: Usage, stages: set[str], shards: set[str]) -> str | None:
    """The file `name` or a folder that holds it, if that is unused."""
    kind, _, rest = name.partition("/")
    child = rest.partition("/")[0]
    known = {"stages": stages, "models": own.models, "sweep": own.points}
    if kind in known and child not in known[kind]:
        return f"{kind}/{child}"
    is_shard = kind in ("stages", "dialogues") and name.endswith((".parquet", ".partial"))
    return name if is_shard and name.rpartition("/")[2] not in shards else None


def leftovers(run: Folder) -> list[Leftover]:
    """Lists the unused files. A sweep's points share stages, so what any of them uses is kept in all."""
    own = usage_of(run)
    usages = {"": own} | {f"sweep/{point}/": usage_of(run / "sweep" / point) for point in own.points}
    stages = {key for usage in usages.values() for key in usage.stages}
    shards = {name for usage in usages.values() for name in (*usage.train, *usage.held_out)}
    retired = [point for point in (run / "sweep").children() if point not in own.points]
    lending = [f"sweep/{point}/" for point in retired if stages & set((run / "sweep" / point / "stages").children())]
    sizes: dict[str, int] = {}
    for name, size in run.sizes().items():
        prefix = max((prefix for prefix in (*usages, *lending) if name.startswith(prefix)), key=len)
        inner = name.removeprefix(prefix)
        if prefix in lending and inner != RUN and not inner.startswith("stages/"):
            part: str | None = inner.partition("/")[0]
        else:
            part = _unused_part(inner, usages.get(prefix, own), stages, shards)
        if part:
            sizes[prefix + part] = sizes.get(prefix + part, 0) + size
    return [Leftover(path, size) for path, size in sorted(sizes.items())]
