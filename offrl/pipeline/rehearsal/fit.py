"""Whether a job fits its GPUs, and which settings would make it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from offrl.core.config.labels import BASE, VALUE
from offrl.core.errors import UserError
from offrl.pipeline.job import Job, Regeneration
from offrl.pipeline.job_file import varied
from offrl.pipeline.rehearsal.memory_plan import GB, MemoryPlan, MemoryPlanner, ModelShape, trained_models
from offrl.pipeline.resources import ClusterResources, ResourcePlan, plan_resources

_SECTIONS = {BASE: "base", VALUE: "value"}
_MOST_CHANGES = 8


def supposed_resources(job: Any) -> ResourcePlan:
    """The plan on a cluster that has the GPUs which the job asks for."""
    return plan_resources(job.compute, ClusterResources.supposing(job.compute.gpus), job.task == "generate")


def _remedies(job: Job | Regeneration) -> Iterator[dict[str, Any]]:
    """Changes that could save memory. Those that leave the results as they are come first."""
    compute = job.compute
    gpus = compute.gpus or 1
    if compute.vllm_memory:
        yield {"compute.vllm_memory": None}
    if compute.pack_tokens:
        yield {"compute.pack_tokens": None}
    if isinstance(job, Job):
        yield {"compute.recompute": True}
        yield {"compute.zero": 3}
        yield {"compute.layout": "separate"}
        yield {"compute.layout": "separate", "compute.gpus": max(4, 2 * gpus)}
    yield {"compute.tensor_parallel": 2 * compute.tensor_parallel, "compute.engine": "vllm"}
    yield {"compute.gpus": 2 * gpus}
    if isinstance(job, Job):
        yield {"compute.offload": True}
        whole = [label for label, settings in trained_models(job).items() if not settings.lora]
        yield {f"{_SECTIONS.get(label, f'methods.{label}')}.lora": {} for label in whole}
    yield {"compute.precision": "bf16"}


def _spelt(value: Any) -> str:
    return {True: "true", None: "null"}[value] if value is True or value is None else str(value)


@dataclass(frozen=True)
class Fit:
    """A job's models on one kind of GPU and node."""

    model: ModelShape
    encoder_weights: int
    longest_row: int
    gpu_bytes: int
    gpus_per_node: int

    def plan(self, job: Job | Regeneration) -> MemoryPlan:
        resources = supposed_resources(job)
        sizes = (self.model, self.encoder_weights, self.longest_row, self.gpu_bytes, self.gpus_per_node)
        return MemoryPlanner(job, resources, *sizes).plan()

    def _excess(self, job: Job | Regeneration) -> int:
        return sum(max(0, use.total - self.gpu_bytes) for use in self.plan(job).gpus)

    def _best_remedy(self, job: Job | Regeneration) -> dict[str, Any]:
        """The first that makes it fit, or else the one that helps most. Empty if none helps."""
        best: dict[str, Any] = {}
        least = self._excess(job)
        for changes in _remedies(job):
            try:
                excess = self._excess(varied(job, changes, ""))
            except UserError:  # such as a layout that needs more GPUs
                continue
            if excess < least:
                best = changes
                least = excess
        return best

    def _advice(self, job: Job | Regeneration) -> str:
        changes: dict[str, Any] = {}
        for _ in range(_MOST_CHANGES):
            if not self._excess(job) or not (remedy := self._best_remedy(job)):
                break
            changes |= remedy
            job = varied(job, remedy, "")
        settings = " ".join(f"{key}={_spelt(value)}" for key, value in changes.items())
        if not self._excess(job):
            return f"It would fit with {settings}"
        needed = f"{self.plan(job).peak.total / GB:.0f} GB"
        return f"{f'Even with {settings} it' if changes else 'It'} needs {needed}, so choose a smaller `model`."

    def describe(self, job: Job | Regeneration) -> str:
        plan = self.plan(job)
        rows = [
            (use.stage, " + ".join(f"{role} {size / GB:.1f}" for role, size in use.roles.items()), use.total / GB)
            for use in plan.gpus
        ]
        return "\n".join(
            [
                f"Memory for {self.model.weights / 1e9:.3g} billion weights on {job.compute.gpus} GPU(s) of "
                f"{self.gpu_bytes / GB:g} GB, worked out from the model's config:",
                tabulate(rows, ["stage", "roles on one GPU", "GB"], floatfmt=".1f"),
                f"Each node of {min(self.gpus_per_node, job.compute.gpus or 1)} GPU(s) needs about "
                f"{plan.host_memory / GB:.0f} GB of host memory and {plan.disk / GB:.0f} GB of scratch disk.",
            ]
        )

    def check(self, job: Job | Regeneration) -> None:
        peak = self.plan(job).peak
        if peak.total > self.gpu_bytes:
            raise UserError(
                f"The stage `{peak.stage}` needs {peak.total / GB:.1f} GB of a GPU, above --gpu-memory="
                f"{self.gpu_bytes / GB:g}. {self._advice(job)}"
            )
