"""`offrl rehearse`: check the folder, plan the memory, and run the job small."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from offrl.core.config.parts import Reward
from offrl.core.environment import environment
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.scratch import chat_scratch
from offrl.models.loading import load_config
from offrl.pipeline.job import AnyJob, Job, Regeneration, Selection
from offrl.pipeline.job_file import load_job, varied
from offrl.pipeline.preflight import check_folders
from offrl.pipeline.ray.startup import require_training_extra
from offrl.pipeline.recipes.generate import reward_of
from offrl.pipeline.recipes.sweep import points_of
from offrl.pipeline.rehearsal.fit import check_memory, describe_memory
from offrl.pipeline.rehearsal.memory_plan import GB, MemoryPlan, ModelShape, encoder_weights, supposed_resources
from offrl.pipeline.rehearsal.scaling import ScaledJob
from offrl.pipeline.rehearsal.tiny_models import without_weights
from offrl.pipeline.run import JobSource, module_folders, run_job
from offrl.pipeline.session import trusting
from offrl.pipeline.settings import rule_for
from offrl.pipeline.writers import prompt_format_for
from offrl.rewards.encoders import Encoder

log = logging.getLogger(__name__)
_ABOUT_THE_SAMPLE = ("offrl.pipeline", "offrl.training.rl")
"""Their warnings judge the results, which for a random model on a few chats mean nothing."""


def _check_writable(out: Folder) -> None:
    try:
        with out.probe():
            pass
    except OSError as error:
        raise UserError(f"out: cannot write to {out}: {error}") from error


def _with_gpu_count(job: AnyJob) -> AnyJob:
    compute = job.compute
    if compute.gpus == 0:
        raise UserError("compute.gpus is 0, so there is no GPU plan to rehearse. Use `offrl run` with data.limit.")
    if compute.gpus:
        return job
    gpus = max(compute.workers or 1, (compute.actors or 1) + (compute.scorers or 0), compute.tensor_parallel)
    if compute.layout == "separate":
        gpus = max(gpus, (compute.workers or 2) + 2 * compute.tensor_parallel)
    log.info("compute.gpus is not set, so the rehearsal supposes %d", gpus)
    return varied(job, {"compute.gpus": gpus}, "")


def _reward(job: Job | Regeneration) -> Reward | None:
    """The job's reward, if it loads an encoder."""
    reward = job.reward if isinstance(job, Job) else reward_of(job)
    loads_encoder = reward and reward.encoder and (isinstance(job, Job) or rule_for(reward).needs_encoder)
    return reward if loads_encoder else None


def _memory_plan(job: Job | Regeneration, gpu_memory: float, gpus_per_node: int, scratch: Path) -> MemoryPlan:
    weights = 0
    if reward := _reward(job):
        encoder = Encoder.of(reward)
        weights = encoder_weights(load_config(without_weights(encoder.name, "reward.encoder", scratch)), encoder.layer)
    model_config = load_config(without_weights(job.model, "model", scratch))
    lengths = job.context if isinstance(job, Job) else prompt_format_for(job)
    longest_row = lengths.window + lengths.max_new_tokens
    return MemoryPlan(job, ModelShape(model_config), weights, longest_row, round(gpu_memory * GB), gpus_per_node)


def _bullets(title: str, lines: Sequence[str]) -> str:
    return "\n".join([title, *(f"- {line}" for line in lines)])


def _run_quietly(job: AnyJob, folders: tuple[str, ...]) -> None:
    def is_useful(record: logging.LogRecord) -> bool:
        judges_results = record.levelno == logging.WARNING and record.name.startswith(_ABOUT_THE_SAMPLE)
        return not judges_results and not record.getMessage().startswith("The report is")

    handlers = list(logging.getLogger("offrl").handlers)
    for handler in handlers:
        handler.addFilter(is_useful)
    try:
        run_job(job, folders)
    finally:
        for handler in handlers:
            handler.removeFilter(is_useful)


def rehearse(
    source: JobSource, overrides: Sequence[str], gpu_memory: float, gpus_per_node: int, show: Callable[[str], None]
) -> None:
    """Plans the memory and runs the job small. `gpu_memory` is in GB; `show` gets the report part by part."""
    job = _with_gpu_count(load_job(source, overrides))
    if isinstance(job, Regeneration) and (job.endpoint or job.imports):
        raise UserError("This job loads no language model, so it has no GPU plan. Run it with data.limit=8 to try it.")
    require_training_extra()
    resources = supposed_resources(job)
    if not isinstance(job, Regeneration):
        points_of(job)
        check_folders(job)
    _check_writable(Folder.at(job.out))
    # Saving a model imports DeepSpeed, which would warn that it found no GPU.
    with trusting(job), chat_scratch() as folder, environment({"DS_ACCELERATOR": "cpu"}):
        scratch = Path(folder)
        if not isinstance(job, Selection):
            memory = _memory_plan(job, gpu_memory, gpus_per_node, scratch / "configs")
            show(describe_memory(memory))
            check_memory(memory)
        small = ScaledJob(job, None if isinstance(job, Selection) else _reward(job), resources, scratch)
        if not isinstance(job, Regeneration) and (isinstance(job, Selection) or job.selector or job.tracker):
            small.not_tried.append("the memory of a selector or tracker")
        show(_bullets("\nScaled down:", small.scaled_down))
        _run_quietly(small.job, module_folders(source))
    passed = f"\nThe rehearsal passed, and {job.out} can be written from here. It could not try:"
    show(_bullets(passed, small.not_tried))
