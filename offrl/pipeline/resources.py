"""One plan for who gets which cores and GPUs, checked before anything starts."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec

from offrl.core.config.parts import Compute
from offrl.core.errors import UserError
from offrl.models.decoding.interface import TREE, VLLM, EngineConfig, EngineKind, SamplingParams
from offrl.models.devices import DeviceSpec

_CORES_FOR_EACH_GPU = 8
"""Assumed when planning for a cluster that is elsewhere."""


@dataclass(frozen=True)
class Role:
    """The processes that do one kind of work, and what each holds."""

    workers: int
    threads: int
    gpus: float = 0.0
    """The GPUs of each worker."""
    takes_turns: bool = False
    """It idles while other roles work, so it reserves no cores."""
    reads: bool = False
    """It runs no model, and makes many items of one. It is never restarted, since it would repeat or lose some."""
    beside_driver: bool = False
    stays_warm: bool = True
    """Its processes may go on to the next stage."""

    @property
    def cpus(self) -> float:
        if self.beside_driver:  # a head node often offers none
            return 0
        return 0.01 if self.takes_turns else self.threads

    def __str__(self) -> str:
        return f"{self.workers} × ({self.threads} threads{f', {self.gpus:g} GPU' if self.gpus else ''})"


CALLER = Role(1, 1, beside_driver=True, stays_warm=False)
"""The process that calls an endpoint."""


@dataclass(frozen=True)
class ResourcePlan:
    """How a job's cores and GPUs are shared among its roles."""

    learner: Role
    pool: Role
    """Scoring stages."""
    generating: Role
    """Generation stages."""
    loop_learner: Role
    generator: Role
    scorer: Role
    engine: EngineKind
    zero: int
    overlapped: tuple[Role, Role]
    """Generators and scorers that work at the same time, in `offrl generate`."""
    compute: Compute
    lanes: int = 1
    lane: "ResourcePlan | None" = None
    """If several models are trained at once, the plan of each."""

    @property
    def device(self) -> DeviceSpec:
        compute = self.compute
        return DeviceSpec(compute.precision, bool(self.pool.gpus), compute.rehearsal, compute.remote_code)

    def device_of(self, role: Role) -> DeviceSpec:
        return replace(self.device, holds_gpu=bool(role.gpus))

    @property
    def readers(self) -> Role:
        """The readers of `offrl generate`. One reads as fast as twenty generators of a tiny model write."""
        workers = self.compute.readers or -(-self.overlapped[0].workers // 8)
        return Role(workers if self.compute.runner == "ray" else 1, 1, takes_turns=True, reads=True)

    @property
    def engine_sleeps(self) -> bool:
        """Whether the RL loop's generators share their GPUs with learners, and so sleep while those train."""
        return 0 < self.generator.gpus < 1

    def engine_of(self, role: Role, samplings: Sequence[SamplingParams] = ()) -> EngineConfig:
        """The engine for a role that will be asked for `samplings`."""
        compute = self.compute
        beams = max((sampling.count for sampling in samplings if sampling.search == "beam"), default=0)
        may_switch = compute.engine == "auto" and compute.tensor_parallel == 1
        if beams and may_switch and not self.engine.is_fast_at_beams:
            return EngineConfig(TREE)
        shares_device = 0 < role.gpus < 1 or compute.runner == "in-process"
        return EngineConfig(
            self.engine, shares_device, max(1, int(role.gpus)), beams, compute.vllm_memory, compute.vllm
        )


@dataclass(frozen=True)
class ClusterResources:
    """The cores and GPUs that there are."""

    cores: tuple[int, ...]
    """The cores of each node."""
    gpus: int
    supposed: bool = False
    """It stands for a cluster that is elsewhere, and so may have what this machine lacks."""

    @classmethod
    def supposing(cls, gpus: int) -> "ClusterResources":
        return cls((_CORES_FOR_EACH_GPU,) * gpus, gpus, supposed=True)

    def threads(self, workers: int) -> int:
        """The most threads for each worker that let all of them be placed."""
        return max(t for t in range(1, max(self.cores) + 1) if t == 1 or sum(c // t for c in self.cores) >= workers)


@cache
def vllm_runs_on_cpu() -> bool:
    """Whether vLLM has a CPU build. A subprocess asks, since importing it is slow and changes torch."""
    if find_spec("vllm") is None:
        return False
    code = "from vllm.platforms import current_platform; raise SystemExit(not current_platform.is_cpu())"
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def _engine(compute: Compute, gpus: int, cluster: ClusterResources) -> EngineKind:
    if compute.engine == TREE.name:
        return TREE
    installed = cluster.supposed or find_spec("vllm") is not None
    starts = installed and (cluster.supposed or not compute.rehearsal or vllm_runs_on_cpu())
    if compute.engine == "auto":
        # vLLM gives its memory back only when its process ends, so it cannot take turns in one process.
        return VLLM if gpus and starts and compute.runner == "ray" else TREE
    if not installed:
        raise UserError("compute.engine is vllm, which is not installed. Run: pip install 'offrl[gpu]'")
    if not starts:
        raise UserError("A rehearsal computes on the CPU, where this build of vLLM cannot. Set compute.engine=tree.")
    return VLLM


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


def _overlapped(
    compute: Compute, cluster: ClusterResources, gpus: int, threads: int, regenerates: bool
) -> tuple[Role, Role]:
    units = max(2, gpus or sum(cluster.cores))
    scorers = compute.scorers or (max(1, units - compute.actors) if compute.actors else units // 2)
    generators = compute.actors or max(1, units - scorers)
    if not gpus:  # each holds a model, so a large machine gets more threads rather than more processes
        generators = compute.actors or min(generators, 4)
        scorers = compute.scorers or min(scorers, 4)
        threads = cluster.threads(generators + scorers)
    if generators + scorers > units and (gpus or compute.scorers) and regenerates:
        raise UserError(f"compute.actors and scorers ask for {generators + scorers} devices; there are {units}.")
    # With no device to spare, the two pools share.
    share = min(gpus, 1) if generators + scorers <= gpus or not gpus else 0.5
    crowded = generators + scorers > (gpus or sum(cluster.cores))
    return Role(generators, threads, share, crowded), Role(scorers, threads, share, crowded)


def plan_resources(compute: Compute, cluster: ClusterResources, regenerates: bool = False) -> ResourcePlan:
    cores = sum(cluster.cores)
    present = cluster.gpus
    gpus = present if compute.gpus is None else compute.gpus
    if gpus > present:
        raise UserError(
            f"compute.gpus asks for {gpus} GPU(s), but there are {present}. Leave it out to use what exists."
        )
    if compute.runner == "in-process":
        if (compute.workers or 1) > 1 or compute.zero or compute.offload or compute.tensor_parallel > 1:
            keys = "compute.workers, zero, offload and tensor_parallel"
            raise UserError(f"compute.runner=in-process is one worker without DeepSpeed: drop {keys}.")
        alone = Role(1, cores, min(gpus, 1))
        engine = _engine(compute, gpus, cluster)
        return ResourcePlan(alone, alone, alone, alone, alone, alone, engine, 0, (alone, alone), compute)
    workers = compute.workers or gpus or 1
    actors = compute.actors or gpus or sum(min(each, 4) for each in cluster.cores)
    for key, count in (("workers", workers), ("actors", actors)):
        if count > (gpus or max(cores, 2)):
            have = f"{gpus} GPU(s)" if gpus else f"{cores} core(s) and no GPU"
            raise UserError(f"compute.{key} asks for {count}, but there are {have}.")

    def role(count: int, takes_turns: bool = False) -> Role:
        threads = min(8, max(1, cores // present - 1)) if gpus else cluster.threads(count)
        return Role(count, threads, min(gpus, 1), takes_turns)

    if gpus:
        loop = _loop_on_gpus(compute, workers, gpus, max(1, role(1).threads // 3))
    else:
        loop = role(workers, True), role(actors, True), role(actors, True)
    # ZeRO-2 exchanges gradients after every pack, which processors cannot overlap with their arithmetic.
    zero = (3 if compute.offload else 2 if workers > 1 and gpus else 0) if compute.zero is None else compute.zero
    if compute.offload and not zero:
        raise UserError("compute.offload needs a ZeRO stage of 1 or more. Leave compute.zero out, for 3.")
    overlapped = _overlapped(compute, cluster, gpus, role(1).threads, regenerates)
    planned = ResourcePlan(
        role(workers), role(actors), role(actors), *loop, _engine(compute, gpus, cluster), zero, overlapped, compute
    )
    return _tensor_parallel(planned, regenerates) if compute.tensor_parallel > 1 else planned


def _tensor_parallel(planned: ResourcePlan, regenerates: bool) -> ResourcePlan:
    """Regroups the generators so that each takes `compute.tensor_parallel` GPUs."""
    size = planned.compute.tensor_parallel

    def widened(role: Role) -> Role:
        if role.gpus < 1 or role.workers < size:
            raise UserError(
                f"compute.tensor_parallel={size} needs that many whole GPUs for generation, which has "
                f"{role.workers * role.gpus:g}. Add GPUs, or raise compute.actors."
            )
        return replace(role, workers=role.workers // size, threads=role.threads * size, gpus=size)

    if not planned.engine.splits_models:
        raise UserError("compute.tensor_parallel needs vLLM and GPUs. Run: pip install 'offrl[gpu]'")
    if regenerates:
        return replace(planned, overlapped=(widened(planned.overlapped[0]), planned.overlapped[1]))
    # In the shared layout the actor loop has one whole model on each GPU.
    generator = widened(planned.generator) if planned.compute.layout == "separate" else planned.generator
    return replace(planned, generating=widened(planned.generating), generator=generator)


def with_lanes(planned: ResourcePlan, cluster: ClusterResources, wanted: int | None) -> ResourcePlan:
    """Splits the cluster for a search. By default it takes the GPUs, or else the nodes, that training leaves idle."""
    compute = planned.compute
    gpus = cluster.gpus if compute.gpus is None else compute.gpus
    room = (gpus or len(cluster.cores)) // planned.learner.workers
    lanes = wanted or (room if compute.runner == "ray" and compute.layout == "shared" else 1)
    if lanes <= 1:
        return planned
    if lanes > (gpus or sum(cluster.cores)) or compute.runner != "ray":
        raise UserError(f"search.parallel={lanes} needs compute.runner=ray, and a GPU or a core for each trial.")
    cores = max(1, sum(cluster.cores) * (gpus // lanes) // cluster.gpus) if gpus else cluster.threads(lanes)
    own = compute.model_copy(update={"gpus": gpus // lanes, "actors": None, "scorers": None})
    lane = plan_resources(own, replace(cluster, cores=(cores,), gpus=gpus // lanes))
    return replace(planned, lanes=lanes, lane=lane)


def local_resources(compute: Compute) -> ClusterResources:
    """This machine's usable cores and GPUs. A rehearsal has as many logical GPUs as it asks for."""
    import torch

    gpus = torch.cuda.device_count()
    if compute.rehearsal:
        gpus = (compute.workers or 1) if compute.gpus is None else compute.gpus
    return ClusterResources((torch.get_num_threads(),), gpus)
