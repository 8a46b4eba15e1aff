"""A small Qwen3.5 against its Qwen3 twin, on one core: python -m benchmarks.hybrid"""

import tempfile
from pathlib import Path

import transformers as hf

from benchmarks.work import milliseconds
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.hardware import CPU, tune_process
from offrl.models.language_model import LanguageModel
from offrl.models.network import Network
from offrl.pipeline.rehearsal.random_inputs import PROMPT_FORMAT, Likelihood, random_dialogues, random_policy
from offrl.training.backend import Optimisation, TorchBackend
from offrl.training.learner import Learner

_SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "vocab_size": 1000}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_LINEAR = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def times(config):
    """To train on one dialogue, and to write five beams for each of its turns."""
    dialogues = random_dialogues(1, config.vocab_size)
    prompts = [Prompt("", turn[0].prompt) for turn in dialogues[0]]
    with tempfile.TemporaryDirectory() as scratch:
        path = random_policy(config, Path(scratch))
        model, decoder = LanguageModel.load(path, PROMPT_FORMAT, CPU), TreeDecoder(path, CPU)
    network = Network(model.lm, model.flat)
    learner = Learner(network, Likelihood(), TorchBackend(network, Optimisation(1e-6), CPU), CPU.device, 2048)
    work = [lambda: learner.step(dialogues, 1e-6, 0), lambda: decoder.generate(prompts, [SamplingParams("beam", 5)])]
    return list(map(milliseconds, work))


if __name__ == "__main__":
    tune_process(1)
    found = times(hf.Qwen3_5TextConfig(**_SHAPE, **_LINEAR)), times(hf.Qwen3Config(**_SHAPE))
    for work, hybrid, twin in zip(("training", "five beams"), *found, strict=True):
        print(f"{work}: {hybrid / twin:.2f} times the twin's time ({hybrid:.0f} and {twin:.0f} ms)")
