"""The RL loop. Each round is: rollouts with their rewards, advantages, an update, a weight sync, and validation.

Every training worker runs it. Only the first talks to the generators and scorers, and it shares what they return.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from offrl.core.batching import batches
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import SAMPLES, stable_seed, write_versioned
from offrl.data.dialogue import GOLD, Example
from offrl.data.shards import examples_of, write_candidates
from offrl.models.decoding.interface import SamplingParams
from offrl.models.network import ForwardRequest
from offrl.training.dataset import Dataset
from offrl.training.methods.on_policy import OnPolicyMethod
from offrl.training.methods.task import MethodTask
from offrl.training.rl.clock import GENERATOR, SCORER, RoundClock
from offrl.training.rl.experience import Experience, rollouts_of, with_advantages, with_old_logprobs
from offrl.training.rl.prompts import prompts_for_round, sync_probe
from offrl.training.rl.rollout_pool import RolloutPool
from offrl.training.rl.watch import MOSTLY, VALIDATION, Watch
from offrl.training.rl.weight_sync import WeightTransport
from offrl.training.rl.workers import RolloutBatch
from offrl.training.trainer import COLLAPSED, Evaluation, Trainer

log = logging.getLogger(__name__)


class RlLoop:
    """Trains PPO, GRPO or Quark, or an offline method that is validated by the reward of its own replies."""

    def __init__(
        self,
        task: MethodTask,
        trainer: Trainer,
        pool: RolloutPool,
        sampling: SamplingParams,
        stage: Folder,
        watch: Watch,
    ) -> None:
        self._task = task
        self._trainer = trainer
        self._pool = pool
        self._transport = WeightTransport(task.model, task.metadata)
        self._sampling = sampling
        self._stage = stage
        self._watch = watch
        self._learner = trainer.learner
        self._workers = trainer.learner.workers
        self._dialogues = Dataset.of_shards(task.train, lambda example: example)
        self._probe = sync_probe(task.train, task.model.renderer)
        self._clock = self._new_clock()
        self._ahead: Iterator[RolloutBatch] | None = None
        self._warned: set[str] = set()

    def run(self) -> None:
        self.start()
        for index in self._trainer.epochs_left():
            if not self._trainer.has_collapsed:
                self.round(index)
        self._workers.lead(self._pool.sleep)  # the next method sizes its packs by the memory that is free
        self._trainer.finish()

    def start(self) -> None:
        """Starts the engines, after any checkpoint is loaded and before the first round is timed."""
        self._workers.lead(partial(self._pool.warm_up, self._learner.device))
        self._sync_weights(policy_version=self._trainer.epochs_left().start)

    def round(self, index: int) -> None:
        method = self._task.method
        self._trainer.begin_epoch()
        self._clock = self._new_clock()

        self._watch.begin_round()
        metrics: dict[str, float] = {}
        if isinstance(method, OnPolicyMethod):
            experience = self._workers.lead(partial(self._collect_experience, method, index))
            if not method.settings.overlap:
                self._workers.lead(self._pool.sleep)
            experience = with_old_logprobs(self._learner, experience)
            experience, metrics = with_advantages(method, experience)
            dataset = Dataset.in_memory(experience, method.settings.passes)
        else:
            dataset = self._stored_candidates(index)
            self._workers.lead(self._pool.sleep)

        resumable = not isinstance(method, OnPolicyMethod)  # fresh rollouts are not stored
        trained = self._trainer.train(dataset, resumable)
        if isinstance(method, OnPolicyMethod) and trained:
            metrics["clip_fraction"] = trained["clip_fraction"]
            self._warn_once(method.health_warnings(metrics))

        metrics["sync_gap"] = self._sync_weights(policy_version=index + 1)

        score = None
        if self._trainer.validates_after(index):
            score = self._workers.lead(self._validation_reward)
            metrics |= {"validation_reward": score, "start_reward": self._watch.start_reward}
        metrics["reply_entropy"] = self._entropy()
        metrics |= self._workers.lead(partial(self._review, index))
        evaluation = Evaluation(score, metrics | self._task.dropped() | self._clock.metrics())
        export = self._task.export_start if COLLAPSED in metrics else self._task.export
        self._trainer.end_epoch(trained, evaluation, export, resumable)

    def _review(self, index: int) -> dict[str, float]:
        """Stores and shows the round's samples, and returns what its replies are like."""
        watch = self._watch
        if samples := watch.samples():
            write_versioned(self._stage, f"{SAMPLES}/{index + 1}.json", {"samples": samples})
            self._trainer.show(samples)
        # A new reward token may leave a model silent until it has learnt what that means.
        has_spoken = any(each.get("validation_empty", 1) <= MOSTLY for each in self._trainer.history)
        is_settled = has_spoken or not self._task.model.renderer.rewards
        if not (is_settled and watch.has_collapsed()):
            self._warn_once(watch.warnings())
            return watch.figures()
        self._warn_once(["Most of its replies are now empty, so it stops. Check that the reward marks those down."])
        return watch.figures() | {COLLAPSED: 1.0}

    def _entropy(self) -> float:
        """The policy's mean entropy along the probe's replies, which are the same in every round."""
        request = ForwardRequest(reduce=lambda logits, _: torch.special.entr(logits.float().softmax(1)).sum(1))
        probed = self._learner.infer(Dataset.in_memory([[self._probe]]), request)
        values = [value for pack, predictions in probed for value in predictions.reduced[pack.state].tolist()]
        return self._workers.lead(lambda: fmean(values))

    def _new_clock(self) -> RoundClock:
        return RoundClock({GENERATOR: len(self._pool.generators), SCORER: len(self._pool.scorers)})

    def _batches(self, examples: Iterable[Example], total: int) -> Iterator[list[Example]]:
        """Splits `total` prompts into batches small enough that every actor has work."""
        size = min(self._task.train[0].size, -(-total // (2 * len(self._pool.generators))))
        needs_gold = self._task.method.rule.needs_gold
        return batches((Example(e.dialogue if needs_gold else e.dialogue.awaiting_reply()) for e in examples), size)

    def _received(self, answers: Iterator[RolloutBatch], purpose: str) -> Iterator[tuple[Example, RolloutBatch]]:
        """Each dialogue with its scored replies, and the batch that it came in."""
        with self._clock.collecting(purpose) as work:
            for batch in answers:
                work += batch.work
                if batch.judge_calls:
                    self._clock.counts["judge_calls"] += batch.judge_calls
                for example in batch.examples:
                    self._clock.counts["reply_tokens"] += sum(len(c.tokens or ()) for c in example.candidates)
                    self._watch.add(purpose, example)
                    without_blank_gold = tuple(c for c in example.candidates if c.rank != GOLD or c.text)
                    yield Example(example.dialogue, without_blank_gold), batch

    def _rollout(
        self, examples: Iterable[Example], total: int, sampling: SamplingParams, purpose: str
    ) -> Iterator[tuple[Example, RolloutBatch]]:
        return self._received(self._pool.rollout(self._batches(examples, total), sampling), purpose)

    def _sampling_for(self, index: int) -> SamplingParams:
        return replace(self._sampling, seed=stable_seed(self._trainer.schedule.seed, index))

    def _ask(self, method: OnPolicyMethod[Any], index: int) -> Iterator[RolloutBatch]:
        prompts = prompts_for_round(self._dialogues, self._trainer.schedule.seed, index, method.settings.dialogues)
        ask = self._pool.start_rollout if method.settings.overlap else self._pool.rollout
        return ask(self._batches(prompts, len(prompts)), self._sampling_for(index))

    def _collect_experience(self, method: OnPolicyMethod[Any], index: int) -> Experience:
        """Collects this round's rollouts. With `overlap` it also starts the next's, on the present weights."""
        overlap = bool(method.settings.overlap)
        answers = self._ahead or self._ask(method, index)
        self._ahead = self._ask(method, index + 1) if overlap and index + 1 < self._trainer.schedule.epochs else None
        experience = []
        for example, batch in self._received(answers, "collection"):
            assert index - overlap <= batch.policy_version <= index
            experience.append(rollouts_of(method, example, batch.sampler_logprobs))
        return experience

    def _stored_candidates(self, index: int) -> Dataset:
        """The base model's candidates, with any replies that the method collects from its second round on."""
        method = self._task.method
        shards = self._task.train
        if method.collects and index:
            rounds = [self._stage / f"rounds/{number}" for number in range(2, index + 2)]
            self._workers.lead(partial(self._store_round, rounds[-1], index))
            shards = method.pool(shards, rounds)
        return self._task.dataset_of(shards)

    def _store_round(self, folder: Folder, index: int) -> None:
        missing = list({shard.name: shard for shard in self._task.train if not folder.has(shard.name)}.values())
        if not missing:
            return
        total = sum(shard.size for shard in missing)
        replies = self._rollout(examples_of(missing), total, self._sampling_for(index), "collection")
        for shard in missing:
            write_candidates(folder, shard.name, [example for example, _ in islice(replies, shard.size)])
        next(replies, None)  # lets the clock stop

    def _sync_weights(self, policy_version: int) -> float:
        """Sends the weights to the engines, and returns the gap between their log-probabilities and the learner's."""
        with self._clock.timing("sync"):
            probed = self._learner.infer(Dataset.in_memory([[self._probe]]), ForwardRequest())
            expected = [own for pack, predictions in probed for own in pack.by_sample(predictions.logprobs)]
            needs_frozen = self._workers.lead(lambda: self._transport.needs_every_weight)
            weights = self._learner.weights(exact=False, frozen=needs_frozen)
            if self._pool.sleeps:
                torch.cuda.empty_cache()  # the engines wake into the memory that this frees
                self._workers.barrier()

            def send() -> float:
                updates = self._transport.prepare(weights)
                self._clock.counts["sync_bytes"] += sum(update.nbytes for update in updates)
                return self._pool.sync(updates, policy_version, self._probe, expected)

            return self._workers.lead(send)

    def _validation_reward(self) -> float:
        dev = self._task.dev
        greedy = self._rollout(examples_of(dev), sum(shard.size for shard in dev), SamplingParams(), VALIDATION)
        return fmean(self._task.method.rule.reward(turn[0]) for example, _ in greedy for turn in example.generated())

    def _warn_once(self, warnings: list[str]) -> None:
        for text in warnings:
            if self._workers.is_first and text not in self._warned:
                log.warning("%s: %s", self._trainer.schedule.title.removeprefix("train "), text)
                self._warned.add(text)
