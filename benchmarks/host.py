"""What the host spends on the GPU path, measured without a GPU: TRITON_INTERPRET=1 python -m benchmarks.host

The models have real depth and almost no width, and a kernel's launch and a graph's replay are left out. So the time
is Python's and the dispatcher's.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import transformers as hf
from triton.runtime.interpreter import GridExecutor

from benchmarks.work import milliseconds
from offrl.models.decoding import seats, tree_decoder
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.hardware import CPU, tune_process
from offrl.models.language_model import LanguageModel
from offrl.models.network import Network
from offrl.pipeline.rehearsal.random_inputs import PROMPT_FORMAT, Likelihood, random_dialogues, random_policy
from offrl.training.backend import Optimisation, TorchBackend
from offrl.training.learner import Learner

_THIN = {"vocab_size": 300, "hidden_size": 8, "num_attention_heads": 1}
_SHAPES = {
    "distilGPT2": hf.GPT2Config(**_THIN, n_layer=6),
    "Llama 1B": hf.LlamaConfig(**_THIN, num_hidden_layers=16, intermediate_size=8),
}


def _counting_steps(step, state, case):
    """In place of a graph: it only counts each seat's steps, so that the prompt ends at the length limit."""
    search = step.__self__.search
    taken, done = search.step.numpy(), search.done.numpy()

    def replay():
        done[taken == search.limits.length - 1] = True
        taken[~done] += 1

    return replay


def training(path):
    network = Network(LanguageModel.load(path, PROMPT_FORMAT, CPU).lm, False)
    learner = Learner(network, Likelihood(), TorchBackend(network, Optimisation(0), CPU), CPU.device, 1 << 16)
    dialogues = random_dialogues(4, 300)
    one_reply = learner.batch([[dialogues[0][0][:1]]])
    learner.update(one_reply, 0, 0)  # runs each kernel's comparison
    with patch.object(GridExecutor, "__call__"):
        step = milliseconds(lambda: learner.update(one_reply, 0, 0))
    packing = milliseconds(lambda: learner.batch(dialogues))
    return f"a training step {step:.1f} ms, and {packing:.1f} ms on the packing thread for 4 dialogues"


def decoding(path, search, turns):
    contexts = [turn[0].prompt for dialogue in random_dialogues(32, 300) for turn in dialogue][:turns]
    prompts = [Prompt(str(number), tokens) for number, tokens in enumerate(contexts)]
    decoder, sampling = tree_decoder.TreeDecoder(path, CPU), [SamplingParams(search, 5)]
    with patch.object(seats, "graph_of", _counting_steps):
        decoder.generate(prompts[:1], sampling)
        with patch.object(GridExecutor, "__call__"):
            whole = milliseconds(lambda: decoder.generate(prompts, sampling))
    return f"a token of 5 {search}s for {turns} turn(s) {whole / PROMPT_FORMAT.max_new_tokens:.2f} ms, with the prefill"


if __name__ == "__main__":
    tune_process(1)
    for name, config in _SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            path = random_policy(config, Path(scratch))
            print(f"{name}: {training(path)}")
            for search in ("beam", "sample"):
                print(*(f"{name}: {decoding(path, search, turns)}" for turns in (1, 288)), sep="\n")
