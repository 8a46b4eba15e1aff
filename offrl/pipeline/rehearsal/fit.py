"""Whether a job fits its GPUs, and which settings would make it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tabulate import tabulate

from offrl.core.config.labels import BASE, VALUE
from offrl.core.errors import UserError
from offrl.pipeline.job import Job, Regeneration
from offrl.pipeline.job_file import varied
from offrl.pipeline.rehearsal.memory_plan import GB, MemoryPlan, trained_models

_SECTIONS = {BASE: "base", VALUE: "value"}
_MOST_CHANGES = 8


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


def _advice(plan: MemoryPlan) -> str:
    """Applies the remedy that helps most, again and again, and says whether the job then fits."""
    changes: dict[str, Any] = {}
    for _ in range(_MOST_CHANGES):
        options: list[tuple[dict[str, Any], MemoryPlan]] = [({}, plan)]
        for remedy in _remedies(plan.job):
            with suppress(UserError):  # such as a layout that needs more GPUs
                changed = replace(plan, job=varied(plan.job, remedy, ""))
                if changed.excess < plan.excess:
                    options.append((remedy, changed))
        remedy, plan = min(options, key=lambda option: option[1].excess)
        changes |= remedy
        if not remedy or not plan.excess:
            break
    settings = " ".join(f"{key}={_spelt(value)}" for key, value in changes.items())
    if not plan.excess:
        return f"It would fit with {settings}"
    needed = f"{plan.peak.total / GB:.0f} GB"
    return f"{f'Even with {settings} it' if changes else 'It'} needs {needed}, so choose a smaller `model`."


def describe_memory(plan: MemoryPlan) -> str:
    gpus = plan.job.compute.gpus
    host_memory, disk = plan.host_memory_and_disk()
    rows = [
        (use.stage, " + ".join(f"{role} {size / GB:.1f}" for role, size in use.roles.items()), use.total / GB)
        for use in plan.gpus
    ]
    return (
        f"Memory for {plan.model.weights / 1e9:.3g} billion weights on {gpus} GPU(s) of "
        f"{plan.gpu_bytes / GB:g} GB, worked out from the model's config:\n"
        f"{tabulate(rows, ['stage', 'roles on one GPU', 'GB'], floatfmt='.1f')}\n"
        f"Each node of {min(plan.gpus_per_node, gpus or 1)} GPU(s) needs about "
        f"{host_memory / GB:.0f} GB of host memory and {disk / GB:.0f} GB of scratch disk."
    )


def check_memory(plan: MemoryPlan) -> None:
    if plan.excess:
        raise UserError(
            f"The stage `{plan.peak.stage}` needs {plan.peak.total / GB:.1f} GB of a GPU, above --gpu-memory="
            f"{plan.gpu_bytes / GB:g}. {_advice(plan)}"
        )
