"""One optimiser step of any method on fixed rows, in this process or in training workers."""

import random
from dataclasses import dataclass, replace
from functools import partial

import torch

from offrl.config.job import Job
from offrl.corpus.dialogue import Candidate, Example
from offrl.corpus.shards import Shard, write_candidates, write_dialogues
from offrl.methods.on_policy import OnPolicy
from offrl.methods.registry import METHODS
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.network import Network
from offrl.rewards.rule import RewardRule
from offrl.storage.folder import Folder
from offrl.tokens.markup import Markup
from offrl.tokens.packing import pack
from offrl.training.backend import Optimisation, TorchBackend
from offrl.training.dataset import Dataset
from offrl.training.group import Group
from offrl.training.learner import Learner
from tests.support.tiny import chat

MARKUP = Markup(max_new_tokens=8)
CASES = {
    "tf": {},
    "tf_all": {},
    "tf_top": {},
    "dt": {},
    "ilql": {"polyak": 1.0},
    "dpo": {},
    "mrt": {},
    "quark": {"kl": 0.05, "entropy": 0.06},
    "ppo": {},
    "grpo": {},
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

        found = dialogue.answered(replies).candidates
        examples.append(
            Example(dialogue, tuple(replace(c, bertscore=1.0 if c.rank < 0 else draw.random()) for c in found))
        )
    name = write_dialogues(Folder.at(folder / "dialogues"), [example.dialogue for example in examples])
    write_candidates(Folder.at(folder / "candidates"), name, examples)
    return Shard(name, count, Folder.at(folder / "dialogues"), (Folder.at(folder / "candidates"),))


def build(
    source,
    kind,
    shard,
    backend=TorchBackend,
    budget=4096,
    flat=False,
    hardware=CPU,
    optimisation=None,
    group=None,
    **changes,
):
    """A learner, and the dataset to train it on."""
    given = {"base": changes} if kind == "tf" else {"methods": {kind: CASES[kind] | changes}}
    job = Job(out="unused", data={"path": "unused"}, **given)
    settings, load = job.methods.get(kind, job.base), partial(LanguageModel.load, source)
    model = load(METHODS[kind].markup(settings, MARKUP), replace(hardware, dtype=torch.float32))
    if flat:
        model.lm.set_attn_implementation("sdpa")
        model = replace(model, flat=True)
    if settings.lora:
        torch.manual_seed(0)
        model = model.adapted(settings.lora.rank, settings.lora.alpha)
        for name, parameter in model.lm.named_parameters():  # an adapter starts as no change, which hides faults
            parameter.data += 0.05 * torch.randn_like(parameter) if "lora_B" in name else 0
    method = METHODS[kind](settings, RewardRule({"bertclick": 1}, 0.6), model, lambda: load(MARKUP, hardware))
    torch.manual_seed(0)
    network = Network(model.lm, model.flat, method.head())
    for parameter in network.head.parameters() if network.head else ():  # heads start at zero, which hides faults
        torch.nn.init.normal_(parameter, std=0.05)
    network.to(hardware.device)
    method.prepare([shard])
    dialogues = [method.turns(example) for example in shard.read()]
    if isinstance(method, OnPolicy):
        packed = pack([turn for turns in dialogues for turn in turns], hardware.device)
        with torch.no_grad():
            method.record(packed, method.with_base(packed, network(packed, method.request(packed, None))))
        method.begin_round(packed.turns)
    learner = Learner(
        network,
        method,
        backend(network, optimisation or Descent(), hardware),
        hardware.device,
        budget,
        group=group or Group(),
    )
    return learner, Dataset.in_memory(dialogues)


def one_step(learner, dataset):
    """The loss, and each weight's gradient as read from its change."""
    before = learner.weights()
    metrics = learner.step(learner.share(dataset, list(dataset.places())), Descent.lr, 0)
    return metrics["loss"], {name: before[name] - value for name, value in learner.weights().items()}


def assert_same_step(found, expected, tolerance=2e-4):
    assert abs(found[0] - expected[0]) <= tolerance * max(1, abs(expected[0]))
    scale = max(gradient.abs().max() for gradient in expected[1].values())
    assert scale > 1e-3
    for name, gradient in expected[1].items():
        torch.testing.assert_close(
            found[1][name].float(), gradient, atol=tolerance * scale, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )
