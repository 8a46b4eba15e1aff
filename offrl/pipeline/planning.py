"""From the main job to its stages."""

from dataclasses import asdict
from typing import Any

from offrl.config import methods as config
from offrl.config.job import BASE, BASELINES, SELECTOR, Job
from offrl.config.selection import Selector, SelectorTraining
from offrl.corpus.shards import Shard
from offrl.corpus.storing import Split
from offrl.errors import UserError
from offrl.evaluation.metrics import OVERLAPS, SETTINGS, optional_metrics
from offrl.generation.decoding import top_k
from offrl.models.card import SelectorCard
from offrl.models.sources import anchored, model_identity
from offrl.pipeline.plan import Plan, Suggesting
from offrl.pipeline.selecting import add_selector
from offrl.pipeline.selector_steps import Learned, Select
from offrl.pipeline.settings import rollout_decoding, rule_of
from offrl.pipeline.steps import (
    Propose,
    Rank,
    Retrieve,
)
from offrl.pipeline.tracking import add_tracker
from offrl.pipeline.work import IndexWork, ShardWork, TrainWork
from offrl.rewards.encoders import Encoder
from offrl.rewards.functions import RewardFunction
from offrl.rewards.judges import Judge
from offrl.rewards.rule import LEARNED
from offrl.storage.folder import Folder
from offrl.storage.stage import Stage
from offrl.tokens.truncation import Strategy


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
        self._plan.versions = {judge.name: judge.version() for judge in [*judges, *self._plan.metrics]}
        self._plan.versions["encoder"] = [model_identity(encoder.name), encoder.layer, encoder.baseline]

    def _base(self) -> TrainWork:
        job, plan = self._job, self._plan
        train, dev = plan.splits["train"], plan.splits["dev"]
        identity = [model_identity(job.model), job.context.identity()]
        identity += [job.base.identity(), job.seed, train.key, dev.key] if job.base else []
        parts = (BASE, job.base, job.seed, plan.stored(train), plan.stored(dev), None, anchored(job.model))
        return plan.add(f"train {BASE}", BASE, identity, lambda stage: TrainWork(stage, *parts))

    def _method(self, label: str, settings: config.MethodSettings, seed: int) -> TrainWork:
        job, plan = self._job, self._plan
        collect = rollout_decoding(job, settings, seed)
        if collect and not all(sample.turns for sample in plan.samples.values()):
            raise UserError(
                f"methods.{label}: the sampled dialogues have no gold reply to score. Raise candidates.share."
            )
        base = plan.models[BASE]
        own = settings.identity("candidates", "collect")  # what they resolve to is added below
        identity: list[Any] = [base.stage.key, own, seed, [s.key for s in plan.samples.values()]]
        identity += [
            job.reward.identity("encoder", "bleurt"),
            plan.versions["encoder"],
            plan.key(plan.judges),
            collect and asdict(collect),
        ]
        train, dev = (plan.stored(plan.samples[name]) for name in ("train", "dev"))
        wanted = None if isinstance(settings, config.OnPolicy) else job.candidates.but(settings.candidates)
        if wanted and not wanted.count and not plan.samples["train"].logged:
            raise UserError(f"methods.{label}: candidates.count is 0, and the data holds no logged suggestions.")
        if wanted and wanted.count:
            rows: ShardWork | None = plan.candidates("train", wanted)
            plan.fed_by[label] = []
            while rows:
                plan.fed_by[label].append(rows)
                rows = rows.after
            train = plan.fed_by[label][0].outputs
            identity.append(plan.fed_by[label][0].stage.key)
            if collect is None:  # otherwise it validates on its own replies
                dev = plan.candidates("dev", wanted).outputs
        parts = (settings.kind, settings, seed, train, dev, base, "", collect)
        return plan.add(f"train {label}", settings.kind, identity, lambda stage: TrainWork(stage, *parts))

    def _evaluation(self) -> None:
        job, plan = self._job, self._plan
        name, count = job.evaluate.split, job.evaluate.top_k
        held_out, train = plan.splits[name], plan.splits["train"]
        replies = {
            label: plan.generated(f"{label} on {name}", model, top_k(count), held_out)
            for label, model in plan.models.items()
        }
        plan.evaluated |= {label: plan.measured(f"{label} on {name}", work) for label, work in replies.items()}
        if plan.tracking:
            plan.tracking.follow(plan, held_out, replies)
        for label in BASELINES:
            title, step = f"{label} on {name}", Retrieve(label, tuple(plan.stored(train)), count)
            retrieved = plan.shards(title, step, [label, train.key, count], plan.stored(held_out))
            plan.evaluated[label] = plan.measured(title, retrieved)

    def _ranking(self) -> None:
        job, plan = self._job, self._plan
        rankers = job.evaluate.rankers
        if rankers is None:
            rankers = tuple(label for label, method in job.methods.items() if isinstance(method, config.Ilql))
        title, held_out = f"{BASE}'s candidates to rank", plan.splits[job.evaluate.split]
        labels = [repeat for ranker in rankers for repeat in plan.repeats.get(ranker, [ranker])]
        for label in dict.fromkeys(labels + [SELECTOR] * bool(job.selector)):
            listed = plan.scored(title, plan.generated(title, plan.models[BASE], top_k(job.evaluate.ranked), held_out))
            if label == SELECTOR:
                step, key = Select(self._selecting), plan.versions[LEARNED]
                plan.rankers[label] = plan.shards(f"by {label}", step, [key], listed)
            else:
                model = plan.models[label].stage
                plan.rankers[label] = plan.shards(f"by {label}", Rank(model), [model.key], listed)

    def _suggesting(self, label: str) -> Suggesting:
        job, plan = self._job, self._plan
        model, train, turns = plan.models[label].stage, plan.splits["train"], job.suggest.turns
        parts, identity = (model, plan.stored(train), turns), [model.key, train.key, turns]
        bank = plan.add(f"index {label}", "index", identity, lambda stage: IndexWork(stage, *parts))

        def pools(name: str, shards: list[Shard]) -> ShardWork:
            title = f"{label}'s suggestions on {name}"
            return plan.scored(
                title, plan.shards(title, Propose(model, bank.stage), [bank.stage.key], shards), judged=False
            )

        dev = plan.stored(plan.splits["dev"])[: -(-job.suggest.calibrate // job.data.shard_size)]
        split = job.evaluate.split
        return Suggesting(
            bank,
            pools("dev", dev),
            pools(split, plan.stored(plan.splits[split])) if job.suggest.evaluate else None,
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
            # Stock replies are chosen by the gold reply, so they are not what a selector will meet.
            wanted = job.candidates.but(config.Drawing(search="beam" if job.candidates.search == "logs" else None))
            train, dev = (
                plan.candidates(name, wanted, True) if wanted.count else plan.samples[name] for name in ("train", "dev")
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
