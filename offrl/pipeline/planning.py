"""The stages of the main job."""

from dataclasses import asdict, dataclass, field
from typing import Any

from offrl.config import methods as config
from offrl.config.job import BASE, BASELINES, SELECTOR, Candidates, Job
from offrl.config.selection import Selector, SelectorTraining
from offrl.corpus.dataset import StoredCandidates
from offrl.corpus.shards import Shard
from offrl.corpus.storing import Split
from offrl.errors import UserError
from offrl.evaluation.metrics import OVERLAPS, SETTINGS, optional_metrics
from offrl.generation.decoding import Decoding, top_k
from offrl.models.card import SelectorCard
from offrl.models.sources import anchored, model_identity
from offrl.pipeline.selecting import add_selector
from offrl.pipeline.stages import Stages
from offrl.pipeline.steps import (
    Call,
    Generate,
    Learned,
    Measure,
    Propose,
    Rank,
    Recall,
    Retrieve,
    Score,
    Select,
    Settle,
)
from offrl.pipeline.tracking import Tracking, add_tracker
from offrl.pipeline.work import IndexWork, ShardWork, TrainWork, cleaning_of, decoding_of, rule_of
from offrl.rewards.encoders import Encoder
from offrl.rewards.functions import RewardFunction
from offrl.rewards.judges import Judge
from offrl.rewards.rule import LEARNED
from offrl.storage.folder import Folder
from offrl.storage.stage import Stage, fingerprint
from offrl.tokens.truncation import Strategy


@dataclass(frozen=True)
class Suggesting:
    bank: IndexWork
    calibration: ShardWork
    held_out: ShardWork | None


@dataclass(kw_only=True)
class Plan(Stages):
    job: Job = field(kw_only=False)
    encoder: Encoder
    judges: list[Judge]
    """The reward's parts other than BERTScore."""
    metrics: list[Judge]
    missing: dict[str, str]
    """Why each metric that does not run cannot."""
    selector: TrainWork | None = None
    tracking: Tracking | None = None
    rankers: dict[str, ShardWork] = field(default_factory=dict)
    suggesting: dict[str, Suggesting] = field(default_factory=dict)
    repeats: dict[str, list[str]] = field(default_factory=dict)
    """For each method, its label under each seed."""
    fed_by: dict[str, list[ShardWork]] = field(default_factory=dict)
    """The stages that made each method's offline training rows."""
    versions: dict[str, Any] = field(default_factory=dict)
    """Of the encoder and of each judge."""


class Planner:
    def __init__(self, job: Job, splits: dict[str, Split], folders: tuple[str, ...], missing: dict[str, str]) -> None:
        """`folders` may hold the modules of reward functions. `missing` has the metrics that cannot run."""
        encoder = Encoder.named(job.reward.encoder, job.reward.layer, job.reward.baseline)
        judges: list[Judge] = [RewardFunction(name, folders) for name in rule_of(job).functions]
        self._job, self._plan = job, Plan(job, splits, encoder=encoder, judges=judges, metrics=[*OVERLAPS], missing={})
        self._plan.sources |= {"model": job.model, "reward.encoder": encoder.name}
        for name, judge in optional_metrics(job.evaluate.perplexity, job.reward.bleurt).items():
            if judge and name in job.reward.kind:
                judges.append(judge)
                self._plan.sources[SETTINGS[name]] = judge.source
            elif judge and name not in missing:
                self._plan.metrics.append(judge)
            else:
                self._plan.missing[name] = missing.get(name, f"{SETTINGS[name]} names no model for it.")
        self._encoder_key = [model_identity(encoder.name), encoder.layer, encoder.baseline]
        self._plan.versions = {judge.name: judge.version() for judge in [*judges, *self._plan.metrics]}
        self._plan.versions["encoder"] = self._encoder_key

    def _key(self, judges: list[Judge]) -> dict[str, Any]:
        return {judge.name: self._plan.versions[judge.name] for judge in judges}

    def _scored(self, title: str, work: ShardWork, with_encoder: bool = True, judged: bool = True) -> ShardWork:
        job, plan = self._job, self._plan
        if with_encoder:
            work = plan.shards(title, Score(plan.encoder), self._encoder_key, work)
            if job.compute.precision != "fp32":
                work = plan.shards(title, Settle(plan.encoder, job.reward.threshold), [job.reward.threshold], work)
        called = plan.judges and judged
        return plan.shards(title, Call(tuple(plan.judges)), [self._key(plan.judges)], work) if called else work

    def _measured(self, title: str, work: ShardWork) -> ShardWork:
        plan = self._plan
        return plan.shards(title, Measure(tuple(plan.metrics)), [self._key(plan.metrics)], self._scored(title, work))

    def _generated(self, title: str, model: TrainWork, decodings: tuple[Decoding, ...], split: Split) -> ShardWork:
        identity = [model.stage.key, list(map(asdict, decodings)), self._job.compute.engine]
        return self._plan.shards(title, Generate(model.stage, decodings), identity, self._plan.stored(split))

    def _candidates(self, name: str, wanted: Candidates, clicks: bool = False) -> ShardWork:
        """With their reward, or with `clicks` only their BERTScore."""
        title = f"{wanted.count} {wanted.search}s a turn for {name}"
        if dataset := StoredCandidates.at(self._job.data.path) if self._job.data.path else None:
            return self._recalled(name, wanted, dataset.manifest(), clicks)
        decodings = (decoding_of(wanted, self._job.seed),)
        generated = self._generated(title, self._plan.models[BASE], decodings, self._plan.samples[name])
        return self._scored(title, generated, clicks or rule_of(self._job).needs_encoder, not clicks)

    def _recalled(self, name: str, wanted: Candidates, made: dict[str, Any], clicks: bool) -> ShardWork:
        """A dataset's scores stand if this job would compute the same ones."""
        job, title, encoder = self._job, f"{wanted.count} stored candidates a turn for {name}", made["encoder"]
        if wanted.count > made["settings"]["count"]:
            held = made["settings"]["count"]
            raise UserError(f"{job.data.path} holds {held} candidates a turn. Set candidates.count to at most that.")
        work = self._plan.shards(
            title, Recall(wanted.count), [wanted.count], self._plan.stored(self._plan.samples[name])
        )
        same = [fingerprint(self._encoder_key[0]), *self._encoder_key[1:]] == [
            encoder[key] for key in ("fingerprint", "layer", "baseline")
        ]
        needed = clicks or rule_of(job).needs_encoder
        if not needed or not same or cleaning_of(job):
            return self._scored(title, work, needed, not clicks)
        settle = Settle(self._plan.encoder, job.reward.threshold)
        return self._scored(
            title, self._plan.shards(title, settle, [settle.threshold, self._encoder_key], work), False, not clicks
        )

    def _base(self) -> TrainWork:
        job, (train, dev) = self._job, (self._plan.splits[name] for name in ("train", "dev"))
        identity = [model_identity(job.model), job.context.identity()]
        identity += [job.base.identity(), job.seed, train.key, dev.key] if job.base else []
        parts = (BASE, job.base, job.seed, self._plan.stored(train), self._plan.stored(dev), None, anchored(job.model))
        return self._plan.add(f"train {BASE}", BASE, identity, lambda stage: TrainWork(stage, *parts))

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
        identity += [
            job.reward.identity("encoder", "bleurt"),
            self._encoder_key,
            self._key(plan.judges),
            collect and asdict(collect),
        ]
        train, dev = (self._plan.stored(plan.samples[name]) for name in ("train", "dev"))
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
        return self._plan.add(f"train {label}", settings.kind, identity, lambda stage: TrainWork(stage, *parts))

    def _evaluation(self) -> None:
        job, plan = self._job, self._plan
        name, count = job.evaluate.split, job.evaluate.top_k
        held_out, train = plan.splits[name], plan.splits["train"]
        replies = {
            label: self._generated(f"{label} on {name}", model, top_k(count), held_out)
            for label, model in plan.models.items()
        }
        plan.evaluated |= {label: self._measured(f"{label} on {name}", work) for label, work in replies.items()}
        if plan.tracking:
            plan.tracking.follow(plan, held_out, replies)
        for label in BASELINES:
            title, step = f"{label} on {name}", Retrieve(label, tuple(self._plan.stored(train)), count)
            retrieved = self._plan.shards(title, step, [label, train.key, count], self._plan.stored(held_out))
            plan.evaluated[label] = self._measured(title, retrieved)

    def _ranking(self) -> None:
        job, plan = self._job, self._plan
        rankers = job.evaluate.rankers
        if rankers is None:
            rankers = tuple(label for label, method in job.methods.items() if isinstance(method, config.Ilql))
        title, held_out = f"{BASE}'s candidates to rank", plan.splits[job.evaluate.split]
        labels = [repeat for ranker in rankers for repeat in plan.repeats.get(ranker, [ranker])]
        for label in dict.fromkeys(labels + [SELECTOR] * bool(job.selector)):
            listed = self._scored(
                title, self._generated(title, plan.models[BASE], top_k(job.evaluate.ranked), held_out)
            )
            if label == SELECTOR:
                step, key = Select(self._selecting), plan.versions[LEARNED]
                plan.rankers[label] = plan.shards(f"by {label}", step, [key], listed)
            else:
                model = plan.models[label].stage
                plan.rankers[label] = plan.shards(f"by {label}", Rank(model), [model.key], listed)

    def _suggesting(self, label: str) -> Suggesting:
        job, plan = self._job, self._plan
        model, train, turns = plan.models[label].stage, plan.splits["train"], job.suggest.turns
        parts, identity = (model, self._plan.stored(train), turns), [model.key, train.key, turns]
        bank = self._plan.add(f"index {label}", "index", identity, lambda stage: IndexWork(stage, *parts))

        def pools(name: str, shards: list[Shard]) -> ShardWork:
            title = f"{label}'s suggestions on {name}"
            return self._scored(
                title, self._plan.shards(title, Propose(model, bank.stage), [bank.stage.key], shards), judged=False
            )

        dev = self._plan.stored(plan.splits["dev"])[: -(-job.suggest.calibrate // job.data.shard_size)]
        split = job.evaluate.split
        return Suggesting(
            bank,
            pools("dev", dev),
            pools(split, self._plan.stored(plan.splits[split])) if job.suggest.evaluate else None,
        )

    def _selector(self, settings: Selector) -> None:
        """It learns from the clicks on the base model's candidates, and from any logged ones."""
        job, plan = self._job, self._plan
        if settings.trained:
            self._selecting: Stage | Folder = Folder.at(settings.trained)
            SelectorCard.read(self._selecting)
        else:
            if not job.candidates.count and not plan.samples["train"].logged:
                raise UserError("selector: candidates.count is 0, and the data holds no logged suggestions.")
            train, dev = (
                self._candidates(name, job.candidates, True) if job.candidates.count else plan.samples[name]
                for name in ("train", "dev")
            )
            training = SelectorTraining(**settings.identity("model", "trained", "length", "strategy"))
            strategy = Strategy(settings.length, **settings.strategy.identity())
            plan.sources["selector.model"] = settings.model
            plan.selector = add_selector(
                plan, SELECTOR, settings.model, training, strategy, (train, dev), job.reward.threshold
            )
            self._selecting = plan.selector.stage
        learned = Learned(self._selecting)
        plan.versions[LEARNED] = learned.version()
        plan.judges += [learned] * (LEARNED in job.reward.kind)
        plan.phases.append([])

    def plan(self) -> Plan:
        job, plan = self._job, self._plan
        plan.samples = {name: plan.splits[name].sample(job.candidates.share, job.seed) for name in ("train", "dev")}
        plan.models[BASE] = self._base()
        plan.phases.append([])
        if job.selector:
            self._selector(job.selector)
        for label, settings in job.methods.items():
            for index, seed in enumerate(job.seeds or (job.seed,)):
                repeat = f"{label}.seed{seed}" if index else label
                plan.repeats.setdefault(label, []).append(repeat)
                plan.models[repeat] = self._method(repeat, settings, seed)
        plan.tracking = add_tracker(plan, job.tracker) if job.tracker else None
        plan.phases.append([])
        self._evaluation()
        self._ranking()
        for label in [BASE, *job.methods] if job.suggest.models is None else job.suggest.models:
            plan.suggesting[label] = self._suggesting(label)
        return plan
