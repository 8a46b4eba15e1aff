"""One plan for who gets which cores and GPUs, checked before anything starts."""

from dataclasses import dataclass, replace
from importlib.util import find_spec

from offrl.config.parts import Compute
from offrl.errors import UserError
from offrl.generation.decoding import Engine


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
    """Scoring stages."""
    generating: Role
    """Generation stages."""
    loop_learner: Role
    generator: Role
    scorer: Role
    engine: str
    zero: int
    overlapped: tuple[Role, Role]
    """Generators and scorers that work at the same time, in `offrl generate`."""

    def engine_of(self, role: Role) -> Engine:
        return Engine(self.engine, 0 < role.gpus < 1, max(1, int(role.gpus)))


@dataclass(frozen=True)
class Supply:
    cores: tuple[int, ...]
    """Of each node."""
    gpus: int
    most: int | None = None
    """The GPUs that an autoscaler could reach."""
    supposed: bool = False
    """It stands for a cluster that is elsewhere, and so may have what this machine lacks."""

    def threads(self, workers: int) -> int:
        """The most for each worker such that all find a place."""
        return max(t for t in range(1, max(self.cores) + 1) if t == 1 or sum(c // t for c in self.cores) >= workers)


@dataclass(frozen=True)
class NodeGroup:
    cores: int
    gpus: int
    count: int


def supply_of(compute: Compute, alive: list[NodeGroup], scalable: list[NodeGroup]) -> Supply:
    """The nodes that are up; or, if the job asks for more or there are none, as many as an autoscaler would start."""
    on_gpus = compute.gpus != 0 and any(group.gpus for group in alive + scalable)

    def units(group: NodeGroup) -> int:
        return group.gpus if on_gpus else group.cores

    nodes, most = [node for node in alive if units(node)], sum(group.gpus * group.count for group in scalable)
    wanted = (on_gpus and compute.gpus) or max(compute.workers or 1, (compute.actors or 1) + (compute.scorers or 0))
    if sum(map(units, nodes)) < wanted and any(map(units, scalable)):
        nodes = []
        for group in sorted(filter(units, scalable), key=units, reverse=True):
            nodes += [group] * min(group.count, -(-(wanted - sum(map(units, nodes))) // units(group)))
    if not nodes:
        raise UserError("The cluster has no node with CPUs, and no autoscaler that could start one.")
    return Supply(tuple(node.cores for node in nodes), sum(node.gpus for node in nodes), most if scalable else None)


def _engine(compute: Compute, gpus: int, supply: Supply) -> str:
    installed = supply.supposed or find_spec("vllm") is not None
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


def _overlapped(compute: Compute, supply: Supply, gpus: int, threads: int, regenerates: bool) -> tuple[Role, Role]:
    units = max(2, gpus or sum(supply.cores))
    scorers = compute.scorers or (max(1, units - compute.actors) if compute.actors else units // 2)
    generators = compute.actors or max(1, units - scorers)
    if not gpus:  # each holds a model, so a large machine gets more threads rather than more processes
        generators, scorers = compute.actors or min(generators, 4), compute.scorers or min(scorers, 4)
        threads = supply.threads(generators + scorers)
    if generators + scorers > units and (gpus or compute.scorers) and regenerates:
        raise UserError(f"compute.actors and scorers ask for {generators + scorers} devices; there are {units}.")
    # With no device to spare, the two pools share.
    share = min(gpus, 1) if generators + scorers <= gpus or not gpus else 0.5
    crowded = generators + scorers > (gpus or sum(supply.cores))
    return Role(generators, threads, share, crowded), Role(scorers, threads, share, crowded)


def plan_resources(compute: Compute, supply: Supply, regenerates: bool = False) -> Resources:
    cores, present = sum(supply.cores), supply.gpus
    gpus = present if compute.gpus is None else compute.gpus
    if gpus > present:
        have = f"there are {present}" if supply.most is None else f"the autoscaler's limit is {supply.most}"
        raise UserError(f"compute.gpus asks for {gpus} GPU(s), but {have}. Leave it out to use what exists.")
    if compute.runner == "in-process":
        if (compute.workers or 1) > 1 or compute.zero or compute.offload or compute.tensor_parallel > 1:
            keys = "compute.workers, zero, offload and tensor_parallel"
            raise UserError(f"compute.runner=in-process is one worker without DeepSpeed: drop {keys}.")
        alone = Role(1, cores, min(gpus, 1))
        return Resources(alone, alone, alone, alone, alone, alone, _engine(compute, gpus, supply), 0, (alone, alone))
    workers = compute.workers or gpus or 1
    actors = compute.actors or gpus or sum(min(each, 4) for each in supply.cores)
    for key, count in (("workers", workers), ("actors", actors)):
        if count > (gpus or max(cores, 2)):
            have = f"{gpus} GPU(s)" if gpus else f"{cores} core(s) and no GPU"
            raise UserError(f"compute.{key} asks for {count}, but there are {have}.")

    def role(count: int, takes_turns: bool = False) -> Role:
        threads = min(8, max(1, cores // present - 1)) if gpus else supply.threads(count)
        return Role(count, threads, min(gpus, 1), takes_turns)

    if gpus:
        loop = _loop_on_gpus(compute, workers, gpus, max(1, role(1).threads // 3))
    else:
        loop = role(workers, True), role(actors, True), role(actors, True)
    # ZeRO-2 exchanges gradients after every pack, which processors cannot overlap with their arithmetic.
    zero = (3 if compute.offload else 2 if workers > 1 and gpus else 0) if compute.zero is None else compute.zero
    if compute.offload and not zero:
        raise UserError("compute.offload needs a ZeRO stage of 1 or more. Leave compute.zero out, for 3.")
    overlapped = _overlapped(compute, supply, gpus, role(1).threads, regenerates)
    planned = Resources(
        role(workers), role(actors), role(actors), *loop, _engine(compute, gpus, supply), zero, overlapped
    )
    return _in_teams(planned, compute, regenerates) if compute.tensor_parallel > 1 else planned


def _in_teams(planned: Resources, compute: Compute, regenerates: bool) -> Resources:
    """Each generator takes several GPUs, so there are fewer generators."""
    size = compute.tensor_parallel

    def team(role: Role) -> Role:
        if role.gpus < 1 or role.workers < size:
            raise UserError(
                f"compute.tensor_parallel={size} needs that many whole GPUs for generation, which has "
                f"{role.workers * role.gpus:g}. Add GPUs, or raise compute.actors."
            )
        return replace(role, workers=role.workers // size, threads=role.threads * size, gpus=size)

    if planned.engine != "vllm":
        raise UserError("compute.tensor_parallel needs vLLM and GPUs. Run: pip install 'offrl[gpu]'")
    if regenerates:
        return replace(planned, overlapped=(team(planned.overlapped[0]), planned.overlapped[1]))
    # In the shared layout the actor loop has one whole model on each GPU.
    generator = team(planned.generator) if compute.layout == "separate" else planned.generator
    return replace(planned, generating=team(planned.generating), generator=generator)


def local_supply() -> Supply:
    """This machine's usable cores and GPUs."""
    import torch

    return Supply((torch.get_num_threads(),), torch.cuda.device_count())
