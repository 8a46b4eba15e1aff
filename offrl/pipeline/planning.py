"""From a job to its stages, each named by a fingerprint of everything that it depends on."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from offrl.config import methods as config
from offrl.config.job import BASE, BASELINES, Candidates, Job
from offrl.corpus.dataset import StoredCandidates
from offrl.corpus.shards import Shard
from offrl.corpus.storing import Split
from offrl.errors import UserError
from offrl.generation.decoding import Decoding, top_k
from offrl.models.sources import model_identity
from offrl.pipeline.steps import Call, Generate, Propose, Rank, Recall, Retrieve, Score, Settle, Step
from offrl.pipeline.work import IndexWork, ShardWork, TrainWork, cleaning_of, decoding_of, rule_of
from offrl.rewards.encoders import Encoder
from offrl.rewards.functions import RewardFunction
from offrl.storage.folder import Folder
from offrl.storage.stage import Stage, fingerprint

Work = TrainWork | IndexWork | ShardWork
W = TypeVar("W", TrainWork, IndexWork, ShardWork)


@dataclass(frozen=True)
class Suggesting:
    bank: IndexWork
    calibration: ShardWork
    held_out: ShardWork | None


@dataclass
class Plan:
    job: Job
    splits: dict[str, Split]
    encoder: Encoder
    functions: tuple[RewardFunction, ...]
    works: list[Work] = field(default_factory=list)
    """Each after all that it needs."""
    samples: dict[str, Split] = field(default_factory=dict)
    """The train and dev dialogues that get candidates."""
    models: dict[str, TrainWork] = field(default_factory=dict)
    evaluated: dict[str, ShardWork] = field(default_factory=dict)
    rankers: dict[str, ShardWork] = field(default_factory=dict)
    suggesting: dict[str, Suggesting] = field(default_factory=dict)
    repeats: dict[str, list[str]] = field(default_factory=dict)
    """For each method, its label under each seed."""
    fed_by: dict[str, list[ShardWork]] = field(default_factory=dict)
    """The stages that made each method's offline training rows."""


class Planner:
    def __init__(self, job: Job, splits: dict[str, Split], folders: tuple[str, ...]) -> None:
        """`folders` may hold the modules of reward functions."""
        self._job, self._out = job, Folder.at(job.out)
        encoder = Encoder.named(job.reward.encoder, job.reward.layer, job.reward.baseline)
        functions = tuple(RewardFunction(name, folders) for name in rule_of(job).functions)
        self._plan = Plan(job, splits, encoder, functions)
        self._encoder_key = [model_identity(encoder.name), encoder.layer, encoder.baseline]
        self._function_key = {function.name: function.version() for function in functions}

    def _stored(self, split: Split) -> list[Shard]:
        return [replace(shard, dialogues=self._out / "dialogues") for shard in split.shards]

    def _add(self, title: str, name: str, identity: list[Any], build: Callable[[Stage], W]) -> W:
        """A stage is taken from the first run folder that has it finished, and is otherwise made in ours."""
        key = f"{name}-{fingerprint(identity, self._job.compute.precision)}"
        homes = [self._out, *map(Folder.at, self._job.reuse)]
        options = [build(Stage(title, home / "stages" / key)) for home in homes]
        work = next((option for option in options if option.finished()), options[0])
        if not any(_same(work, other) for other in self._plan.works):
            self._plan.works.append(work)
        return work

    def _shards(self, title: str, step: Step, identity: list[Any], source: list[Shard] | ShardWork) -> ShardWork:
        name = type(step).__name__.lower()
        if isinstance(source, list):
            return self._add(f"{name} {title}", name, identity, lambda stage: ShardWork(stage, step, source))
        identity = [source.stage.key, *identity]
        return self._add(
            f"{name} {title}", name, identity, lambda stage: ShardWork(stage, step, source.outputs, source)
        )

    def _scored(self, title: str, work: ShardWork, with_encoder: bool = True, with_functions: bool = True) -> ShardWork:
        job, plan = self._job, self._plan
        if with_encoder:
            work = self._shards(title, Score(plan.encoder), self._encoder_key, work)
            if job.compute.precision != "fp32":
                work = self._shards(title, Settle(plan.encoder, job.reward.threshold), [job.reward.threshold], work)
        called = plan.functions and with_functions
        return self._shards(title, Call(plan.functions), [self._function_key], work) if called else work

    def _generated(self, title: str, model: TrainWork, decodings: tuple[Decoding, ...], split: Split) -> ShardWork:
        identity = [model.stage.key, list(map(asdict, decodings)), self._job.compute.engine]
        return self._shards(title, Generate(model.stage, decodings), identity, self._stored(split))

    def _candidates(self, name: str, wanted: Candidates) -> ShardWork:
        title = f"{wanted.count} {wanted.search}s a turn for {name}"
        if dataset := StoredCandidates.at(self._job.data.path) if self._job.data.path else None:
            return self._recalled(name, wanted, dataset.manifest())
        decodings = (decoding_of(wanted, self._job.seed),)
        generated = self._generated(title, self._plan.models[BASE], decodings, self._plan.samples[name])
        return self._scored(title, generated, rule_of(self._job).needs_encoder)

    def _recalled(self, name: str, wanted: Candidates, made: dict[str, Any]) -> ShardWork:
        """A dataset's scores stand if this job would compute the same ones."""
        job, title, encoder = self._job, f"{wanted.count} stored candidates a turn for {name}", made["encoder"]
        if wanted.count > made["settings"]["count"]:
            held = made["settings"]["count"]
            raise UserError(f"{job.data.path} holds {held} candidates a turn. Set candidates.count to at most that.")
        work = self._shards(title, Recall(wanted.count), [wanted.count], self._stored(self._plan.samples[name]))
        same = [fingerprint(self._encoder_key[0]), *self._encoder_key[1:]] == [
            encoder[key] for key in ("fingerprint", "layer", "baseline")
        ]
        if not rule_of(job).needs_encoder or not same or cleaning_of(job):
            return self._scored(title, work, rule_of(job).needs_encoder)
        settle = Settle(self._plan.encoder, job.reward.threshold)
        return self._scored(title, self._shards(title, settle, [settle.threshold, self._encoder_key], work), False)

    def _base(self) -> TrainWork:
        job, (train, dev) = self._job, (self._plan.splits[name] for name in ("train", "dev"))
        identity = [
            model_identity(job.model),
            job.context.identity(),
            job.base.identity(),
            job.seed,
            train.key,
            dev.key,
        ]
        source = str(Path(job.model).resolve()) if Path(job.model).is_dir() else job.model
        parts = (BASE, job.base, job.seed, self._stored(train), self._stored(dev), None, source)
        return self._add(f"train {BASE}", BASE, identity, lambda stage: TrainWork(stage, *parts))

    def _method(self, label: str, settings: config.MethodSettings, seed: int) -> TrainWork:
        job, plan, collect = self._job, self._plan, None
        if isinstance(settings, config.OnPolicy):
            collect = Decoding("sample", settings.samples, settings.temperature, seed)
        elif isinstance(settings, config.Quark):
            collect = decoding_of(job.candidates.but(settings.candidates).but(settings.collect), seed)
        elif getattr(settings, "select", None) == "reward":
            collect = Decoding()
        if collect and not all(sample.turns for sample in plan.samples.values()):
            raise UserError(
                f"methods.{label}: the sampled dialogues have no gold reply to score. Raise candidates.share."
            )
        base = plan.models[BASE]
        own = settings.identity("candidates", "collect")  # what they resolve to is added below
        identity: list[Any] = [base.stage.key, own, seed, [s.key for s in plan.samples.values()]]
        identity += [job.reward.identity("encoder"), self._encoder_key, self._function_key, collect and asdict(collect)]
        train, dev = (self._stored(plan.samples[name]) for name in ("train", "dev"))
        wanted = None if isinstance(settings, config.OnPolicy) else job.candidates.but(settings.candidates)
        if wanted and not wanted.count and not plan.samples["train"].logged:
            raise UserError(f"methods.{label}: candidates.count is 0, and the data holds no logged suggestions.")
        if wanted and wanted.count:
            rows: ShardWork | None = self._candidates("train", wanted)
            plan.fed_by[label] = []
            while rows:
                plan.fed_by[label].append(rows)
                rows = rows.after
            train = plan.fed_by[label][0].outputs
            identity.append(plan.fed_by[label][0].stage.key)
            if collect is None:  # otherwise it validates on its own replies
                dev = self._candidates("dev", wanted).outputs
        parts = (settings.kind, settings, seed, train, dev, base, "", collect)
        return self._add(f"train {label}", settings.kind, identity, lambda stage: TrainWork(stage, *parts))

    def _evaluation(self) -> None:
        job, plan = self._job, self._plan
        name, count = job.evaluate.split, job.evaluate.top_k
        held_out, train = plan.splits[name], plan.splits["train"]
        for label, model in plan.models.items():
            title = f"{label} on {name}"
            plan.evaluated[label] = self._scored(title, self._generated(title, model, top_k(count), held_out))
        for label in BASELINES:
            title, step = f"{label} on {name}", Retrieve(label, tuple(self._stored(train)), count)
            retrieved = self._shards(title, step, [label, train.key, count], self._stored(held_out))
            plan.evaluated[label] = self._scored(title, retrieved)

    def _ranking(self) -> None:
        job, plan = self._job, self._plan
        rankers = job.evaluate.rankers
        if rankers is None:
            rankers = tuple(label for label, method in job.methods.items() if isinstance(method, config.Ilql))
        title, held_out = f"{BASE}'s candidates to rank", plan.splits[job.evaluate.split]
        for label in (repeat for ranker in rankers for repeat in plan.repeats.get(ranker, [ranker])):
            listed = self._generated(title, plan.models[BASE], top_k(job.evaluate.ranked), held_out)
            model = plan.models[label].stage
            plan.rankers[label] = self._shards(f"by {label}", Rank(model), [model.key], self._scored(title, listed))

    def _suggesting(self, label: str) -> Suggesting:
        job, plan = self._job, self._plan
        model, train, turns = plan.models[label].stage, plan.splits["train"], job.suggest.turns
        parts, identity = (model, self._stored(train), turns), [model.key, train.key, turns]
        bank = self._add(f"index {label}", "index", identity, lambda stage: IndexWork(stage, *parts))

        def pools(name: str, shards: list[Shard]) -> ShardWork:
            title = f"{label}'s suggestions on {name}"
            return self._scored(
                title, self._shards(title, Propose(model, bank.stage), [bank.stage.key], shards), with_functions=False
            )

        dev = self._stored(plan.splits["dev"])[: -(-job.suggest.calibrate // job.data.shard_size)]
        split = job.evaluate.split
        return Suggesting(
            bank, pools("dev", dev), pools(split, self._stored(plan.splits[split])) if job.suggest.evaluate else None
        )

    def plan(self) -> Plan:
        job, plan = self._job, self._plan
        plan.samples = {name: plan.splits[name].sample(job.candidates.share, job.seed) for name in ("train", "dev")}
        plan.models[BASE] = self._base()
        for label, settings in job.methods.items():
            for index, seed in enumerate(job.seeds or (job.seed,)):
                repeat = f"{label}.seed{seed}" if index else label
                plan.repeats.setdefault(label, []).append(repeat)
                plan.models[repeat] = self._method(repeat, settings, seed)
        self._evaluation()
        self._ranking()
        for label in [BASE, *job.methods] if job.suggest.models is None else job.suggest.models:
            plan.suggesting[label] = self._suggesting(label)
        return plan


def _same(one: Work, other: Work) -> bool:
    return one.stage.folder == other.stage.folder and getattr(one, "inputs", None) == getattr(other, "inputs", None)
