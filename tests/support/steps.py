"""One optimiser step of any method on fixed samples, in this process or in training workers."""

import random
from dataclasses import dataclass, replace

import torch

from offrl.core.storage.folder import Folder
from offrl.data.dialogue import OUTCOME, Candidate, Example
from offrl.data.outcomes import OutcomeScale
from offrl.data.shards import Shard, write_candidates, write_dialogues
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.pipeline.job import Job
from offrl.pipeline.resources import ClusterResources, plan_resources
from offrl.pipeline.stages.train_spec import LanguageTask, TrainSpec
from offrl.pipeline.stages.train_worker import TrainWorker
from offrl.rewards.returns import Returns
from offrl.rewards.rule import RewardRule
from offrl.training.backend import Optimisation
from offrl.training.dataset import Dataset
from offrl.training.methods.on_policy import OnPolicyMethod
from offrl.training.rl.experience import rollouts_of, with_advantages, with_old_logprobs
from offrl.training.worker_group import WorkerGroup
from tests.support.tiny import chat

PROMPT_FORMAT = PromptFormat(max_new_tokens=8)
CASES = {
    "tf": {},
    "control": {},
    "tf_all": {},
    "tf_top": {},
    "dt": {},
    "ilql": {"polyak": 1.0},
    "dpo": {},
    "mrt": {},
    "quark": {"kl": 0.05, "entropy": 0.06},
    "ppo": {},
    "grpo": {},
    "click": {},
    "awr": {"weights": "success"},
    "value": {},
    "plugin": {"loss": "tests.support.toy:squared_gap"},
}


@dataclass(frozen=True)
class Descent(Optimisation):
    """With a huge epsilon Adam's step is the gradient itself, so a wrong constant factor shows."""

    lr: float = 1e4
    clip: float = 1e9

    def optimiser(self, network):
        return torch.optim.AdamW(
            [p for p in network.parameters() if p.requires_grad], self.lr, (0.0, 0.0), eps=1e4, weight_decay=0
        )


def scored_shard(folder, renderer, count=7):
    """Dialogues of unequal size, with replies of 1 to 30 tokens."""
    draw, examples = random.Random(0), []
    for number in range(count):
        dialogue = chat(
            *(f"{number} {'word ' * draw.randrange(3)}" for _ in range(2 + 2 * (number % 3))), id=str(number)
        )

        def replies(turn):
            tokens = [(*(draw.randrange(1, 300) for _ in range(length)), renderer.end) for length in (0, 3, 29)]
            return [Candidate(turn, rank, f"reply {rank}", ids) for rank, ids in enumerate(tokens)]

        dialogue = replace(dialogue, fields={OUTCOME: 1 + number % 4} if number else {})
        found = dialogue.answered(replies).candidates
        examples.append(
            Example(dialogue, tuple(replace(c, bertscore=1.0 if c.rank < 0 else draw.random()) for c in found))
        )
    name = write_dialogues(Folder.at(folder / "dialogues"), [example.dialogue for example in examples])
    write_candidates(Folder.at(folder / "candidates"), name, examples)
    return Shard(name, count, Folder.at(folder / "dialogues"), (Folder.at(folder / "candidates"),))


class _Worker(TrainWorker):
    """The real wiring. Adapters and heads start as no change, which hides faults, so they are made random."""

    flat = False
    descent = None

    def optimisation(self, settings):
        return self.descent

    def learner(self, settings, network, objective, body, ref_model):
        torch.manual_seed(0)
        for name, parameter in network.named_parameters():
            if "lora_B" in name or name.startswith("head."):
                parameter.data = (0.05 * torch.randn(parameter.shape)).to(parameter.dtype)
        if self.flat:
            for each in filter(None, (network, ref_model)):
                each.lm.set_attn_implementation("eager")
                each.flat = True
        return super().learner(settings, network, objective, body, ref_model)


def task_of(source, kind, shard, compute=None, flat=False, optimisation=None, group=None, **changes):
    """A method as a training worker builds it. `compute` holds the job's keys of that name."""
    section = {"tf": "base", "value": "value"}.get(kind)
    given = {section: changes} if section else {"methods": {kind: CASES[kind] | changes}}
    compute = {"precision": "fp32", "gpus": 0, "pack_tokens": 4096} | (compute or {})
    job = Job(out="unused", data={"path": "unused"}, compute=compute, reward={"outcome": "csat"}, **given)
    resources = plan_resources(job.compute, ClusterResources((2,), 0))
    worker = _Worker(resources, group or WorkerGroup(), job.compute.pack_tokens)
    worker.flat = flat
    worker.descent = optimisation or Descent()
    rule = RewardRule({"bertclick": 1}, 0.6, Returns(OutcomeScale(0, 4), 0.9))
    method = LanguageTask(PROMPT_FORMAT, rule, bank_train=[shard] if kind == "click" else [])
    settings = getattr(job, section) if section else job.methods[kind]
    torch.manual_seed(0)
    return worker.method_task(TrainSpec(kind, settings, 0, str(source), method, [shard]), source)


def dataset_of(task):
    stored = task.dataset(0)
    if not isinstance(task.method, OnPolicyMethod):
        return Dataset.in_memory([stored.get(*index) for index in stored.indices()])
    experience = [rollouts_of(task.method, example, {}) for example in task.train[0].read()]
    return Dataset.in_memory(with_advantages(task.method, with_old_logprobs(task.learner, experience))[0])


def build(*arguments, **options):
    """A learner, and the dataset to train it on."""
    task = task_of(*arguments, **options)
    return task.learner, dataset_of(task)


def one_step(learner, dataset):
    """The loss, and each weight's gradient as read from its change."""
    before = learner.weights()
    metrics = learner.step(learner.share(dataset, list(dataset.indices())), Descent.lr, 0)
    return metrics["loss"], {name: before[name] - value for name, value in learner.weights().items()}


def assert_same_step(found, expected, tolerance=2e-4):
    assert abs(found[0] - expected[0]) <= tolerance * max(1, abs(expected[0]))
    scale = max(gradient.abs().max() for gradient in expected[1].values())
    assert scale > 1e-3
    for name, gradient in expected[1].items():
        torch.testing.assert_close(
            found[1][name].float(), gradient, atol=tolerance * scale, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )
