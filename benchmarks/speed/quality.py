"""Whether the fast paths cost anything: validation loss, and click labels."""

from typing import Any

import numpy as np
import torch

from benchmarks.speed.ours import task_for
from benchmarks.speed.workload import Inputs
from offrl.models.hardware import Hardware
from offrl.rewards.encoders import Encoder
from offrl.rewards.scoring import Scorer
from offrl.training.backend import Optimisation
from offrl.training.dataset import Dataset
from offrl.training.sampled_softmax import VocabSampler

_TRAINED, _HELD_OUT, _STEP = 48, 16, 2
_PAIRS = 5000


def _validation_loss(inputs: Inputs, precision: str, flat: bool = False, seed: int = 0, **changes: Any) -> float:
    task = task_for(inputs.pretrained, precision, "tf", **changes)
    learner, method = task.learner, task.method
    if flat:
        learner.network.lm.set_attn_implementation("sdpa")
        learner.network.flat = True
    dialogues = [method.groups(example) for example in inputs.examples()[: _TRAINED + _HELD_OUT]]
    dataset, rates = Dataset.in_memory(dialogues[:_TRAINED]), Optimisation(5e-4, schedule="linear", warmup=0.1)
    if task.softmax_sample:
        learner.vocab_sampler = VocabSampler(task.softmax_sample, task.model.vocabulary, dataset)
    length = dataset.length(_STEP)
    for step, indices in enumerate(dataset.steps(_STEP, seed, 0)):
        learner.step(learner.share(dataset, indices), rates.rate(step / length, (step + 1) / length), step)
    return learner.mean_loss(Dataset.in_memory(dialogues[_TRAINED:]))


def losses(inputs: Inputs, precision: str) -> dict[str, float]:
    """A second order of the same dialogues shows how large a difference means nothing."""
    return {
        "defaults": _validation_loss(inputs, precision),
        "flat fp32": _validation_loss(inputs, "fp32", flat=True),
        "softmax_sample": _validation_loss(inputs, precision, softmax_sample=4096),
        "softmax_sample in another order": _validation_loss(inputs, precision, seed=1, softmax_sample=4096),
    }


def clicks(inputs: Inputs, precision: str) -> dict[str, Any]:
    """The run's stored labels, or new ones if the precision differs, against the bert_score package in fp32."""
    from bert_score import BERTScorer
    from transformers import AutoTokenizer

    found = [(c, e.gold(c)) for e in inputs.examples() for turn in e.generated() for c in turn if c.text.strip()]
    pairs, encoder = [(c.text, gold) for c, gold in found[:_PAIRS]], Encoder.named("FacebookAI/roberta-large")
    ours = np.array([c.bertscore for c, _ in found[:_PAIRS]])
    if any(c.approximate for c, _ in found) != (precision == "bf16"):
        ours = np.array(Scorer(encoder, Hardware.detect(precision)).pairs(pairs, 0.6))
    oracle = BERTScorer(encoder.name, num_layers=encoder.layer)
    # The package's own way to add the leading space is ignored by transformers 5.
    oracle._tokenizer = AutoTokenizer.from_pretrained(encoder.name, add_prefix_space=True)
    with torch.no_grad():
        raw = oracle.score(*map(list, zip(*pairs, strict=True)))[2].numpy()
    theirs = (raw - encoder.baseline) / (1 - encoder.baseline)
    differing = int(((ours > 0.6) != (theirs > 0.6)).sum())
    return {"pairs": len(pairs), "labels that differ": differing, "largest gap": float(np.abs(ours - theirs).max())}
