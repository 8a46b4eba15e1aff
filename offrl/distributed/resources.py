"""One plan for who gets which cores and GPUs, checked before anything starts."""

from dataclasses import dataclass
from importlib.util import find_spec

from offrl.config.job import Compute
from offrl.errors import UserError


@dataclass(frozen=True)
class Role:
    workers: int
    threads: int
    gpus: float = 0.0
    """For each worker."""
    takes_turns: bool = False
    """It idles while other roles work, so it reserves no cores."""

    @property
    def cpus(self) -> float:
        return 0.01 if self.takes_turns else self.threads

    def __str__(self) -> str:
        return f"{self.workers} × ({self.threads} threads{f', {self.gpus:g} GPU' if self.gpus else ''})"


@dataclass(frozen=True)
class Resources:
    learner: Role
    pool: Role
    """Generation and scoring stages."""
    loop_learner: Role
    generator: Role
    scorer: Role
    engine: str
    zero: int


def _engine(compute: Compute, gpus: int) -> str:
    installed = find_spec("vllm") is not None
    if compute.engine == "vllm" and not installed:
        raise UserError("compute.engine is vllm, which is not installed. Run: pip install 'offrl[gpu]'")
    return ("vllm" if gpus and installed else "tree") if compute.engine == "auto" else compute.engine


def _loop_on_gpus(compute: Compute, workers: int, gpus: int, threads: int) -> tuple[Role, Role, Role]:
    if compute.layout == "shared":
        # Ray fills a GPU before it opens the next. Started in the order generator, scorer, learner, these
        # fractions put exactly one of each on a GPU.
        return Role(workers, threads, 0.2, True), Role(gpus, threads, 0.51, True), Role(gpus, threads, 0.25, True)
    learners = compute.workers or max(1, gpus // 2)
    if gpus - learners < 2:
        raise UserError(f"compute.layout=separate needs {learners + 2} GPUs for its three roles; there are {gpus}.")
    scorers = (gpus - learners) // 2
    return Role(learners, threads, 1), Role(gpus - learners - scorers, threads, 1), Role(scorers, threads, 1)


def plan_resources(compute: Compute, cores: int, present: int) -> Resources:
    """`present` is the number of GPUs that exist."""
    gpus = present if compute.gpus is None else compute.gpus
    if gpus > present:
        raise UserError(
            f"compute.gpus asks for {gpus} GPU(s), but there are {present}. Leave it out to use what exists."
        )
    if compute.runner == "in-process":
        if (compute.workers or 1) > 1 or compute.zero:
            raise UserError("compute.runner=in-process is one worker without DeepSpeed: drop compute.workers and zero.")
        alone = Role(1, cores, min(gpus, 1))
        return Resources(alone, alone, alone, alone, alone, _engine(compute, gpus), 0)
    workers = compute.workers or gpus or 1
    actors = compute.actors or gpus or min(cores, 4)
    for key, count in (("workers", workers), ("actors", actors)):
        if count > (gpus or max(cores, 2)):
            have = f"{gpus} GPU(s)" if gpus else f"{cores} core(s) and no GPU"
            raise UserError(f"compute.{key} asks for {count}, but there are {have}.")

    def role(count: int, takes_turns: bool = False) -> Role:
        return Role(
            count, min(8, max(1, cores // gpus - 1)) if gpus else max(1, cores // count), min(gpus, 1), takes_turns
        )

    if gpus:
        loop = _loop_on_gpus(compute, workers, gpus, max(1, role(1).threads // 3))
    else:
        loop = role(workers, True), role(actors, True), role(actors, True)
    zero = (2 if workers > 1 else 0) if compute.zero is None else compute.zero
    return Resources(role(workers), role(actors), *loop, _engine(compute, gpus), zero)


def local_hardware() -> tuple[int, int]:
    """This machine's usable cores and GPUs."""
    import torch

    return torch.get_num_threads(), torch.cuda.device_count()
