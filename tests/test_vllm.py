"""Our vLLM engine against real vLLM, in the environment that `make test-vllm` builds."""

import shutil

import pytest
import torch

from offrl.generation.decoding import Decoding, Prompt
from offrl.generation.tree_decoder import TreeDecoder
from offrl.generation.vllm_engine import VllmEngine
from offrl.models.hardware import Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.network import Network, Request
from offrl.tokens.markup import Markup
from offrl.tokens.packing import pack
from offrl.tokens.tree import Row
from tests.support import tiny
from tests.test_decoding import prompts_for

pytestmark = pytest.mark.vllm
MARKUP = Markup(max_new_tokens=8, bins=2)
FP32 = Hardware.detect("fp32")


@pytest.fixture(scope="module", params=[("gpt2", None), ("llama", None), ("qwen3", "rewriting")], ids=str)
def engines(request, tiny_model, tmp_path_factory):
    source = tiny_model(request.param[0], spread=0.15, template=request.param[1])
    path = tiny.exported(source, tmp_path_factory.mktemp("vllm"), MARKUP, end_bias=6)
    return VllmEngine(path, FP32, shares_device=True), TreeDecoder(path, FP32), path


def assert_same_logprobs(one, other, rows):
    for found, expected in zip(one.logprobs(rows), other.logprobs(rows), strict=True):
        assert found == pytest.approx(expected, abs=1e-3)


def test_greedy_replies_beams_and_logprobs_equal_the_tree_decoders(engines):
    vllm, tree, _ = engines
    prompts, searches = prompts_for(tree.renderer)[:12], [Decoding(), Decoding("beam", 3)]
    replies = tree.generate(prompts, searches)
    assert vllm.generate(prompts, searches) == replies
    assert_same_logprobs(
        vllm, tree, [Row(prompt.tokens, found[0]) for prompt, found in zip(prompts, replies, strict=True)]
    )


def test_samples_are_seeded_and_hold_no_marker(engines):
    vllm, tree, _ = engines
    prompts = [Prompt(name, prompts_for(tree.renderer)[1].tokens) for name in "ab"]
    first, again, other = (vllm.generate(prompts, [Decoding("sample", 20, seed=seed)]) for seed in (0, 0, 1))
    assert first == again != other
    assert first[0] != first[1]
    assert not {token for replies in first for reply in replies for token in reply} & vllm.banned


def test_a_synced_engine_equals_a_fresh_one(engines, tmp_path):
    vllm, tree, path = engines
    prompt = prompts_for(tree.renderer)[-1]
    row = Row(prompt.tokens, tree.renderer.reply("banana"))
    assert vllm.generate([prompt], [Decoding()]) != [[row.reply]]  # and fills the prefix cache
    model = LanguageModel.load(path, MARKUP, FP32)
    network, optimiser = Network(model.lm, model.flat), torch.optim.Adam(model.lm.parameters(), 5e-3)
    for _ in range(40):
        optimiser.zero_grad()
        (-network(pack([[row]], FP32.device), Request())["logprobs"].mean()).backward()
        optimiser.step()
    model.save(tmp_path)
    shutil.copy(path / "offrl.json", tmp_path)
    vllm.load_weights(tmp_path)
    assert vllm.generate([prompt], [Decoding()]) == [[row.reply]]
    assert_same_logprobs(vllm, TreeDecoder(tmp_path, FP32), [row, Row(prompt.tokens, (5, 6, 7))])
