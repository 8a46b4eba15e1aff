"""Our vLLM engine against real vLLM, in the environment that `make test-vllm` builds."""

import logging
import re
import shutil
from pathlib import Path

import pytest
import torch

import offrl
from offrl.core.errors import UserError
from offrl.models.decoding.engines import open_engine
from offrl.models.decoding.interface import VLLM, EngineConfig, Prompt, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.decoding.vllm_engine import VllmEngine
from offrl.models.hardware import Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.mapped import stored_weights
from offrl.models.network import ForwardRequest, Network
from offrl.models.tokens.packing import pack
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import Sample
from tests.models.test_decoding import prompts_for
from tests.models.test_families import FAMILIES
from tests.support import tiny

pytestmark = pytest.mark.vllm
PROMPT_FORMAT = PromptFormat(max_new_tokens=8, bins=2)
UNTRIED = ("gemma3", "qwen3.5", "qwen3-next", "lfm2")
ON_VLLM = [
    "gpt2",
    *(pytest.param(name, marks=pytest.mark.rehearsal) for name in FAMILIES if name not in ("gpt2", *UNTRIED)),
]
"""Each architecture takes vLLM half a minute to inspect. Gemma 3 needs torchvision, which this environment lacks."""
MANUAL = Path(__file__).parents[2] / "docs/guides/models.md"
FP32 = Hardware.detect("fp32")


@pytest.fixture(scope="module", params=[("gpt2", None), ("llama", None), ("qwen3", "rewriting")], ids=str)
def engines(request, tiny_model, tmp_path_factory):
    spare = 1500 if request.param[0] == "llama" else 0  # more banned tokens than a request may bias
    source = tiny_model(request.param[0], spread=0.15, template=request.param[1], spare_rows=spare)
    path = tiny.exported(source, tmp_path_factory.mktemp("vllm"), PROMPT_FORMAT, end_bias=6)
    return VllmEngine(path, FP32, EngineConfig(VLLM, True, beams=3)), TreeDecoder(path, FP32), path


def assert_same_logprobs(one, other, rows):
    for found, expected in zip(one.logprobs(rows), other.logprobs(rows), strict=True):
        assert found == pytest.approx(expected, abs=1e-3)


def test_greedy_replies_beams_and_logprobs_equal_the_tree_decoders(engines):
    vllm, tree, _ = engines
    prompts, searches = prompts_for(tree.renderer)[:12], [SamplingParams(), SamplingParams("beam", 3)]
    replies = tree.generate(prompts, searches)
    assert vllm.generate(prompts, searches) == replies
    assert_same_logprobs(
        vllm, tree, [Sample(prompt.tokens, found[0]) for prompt, found in zip(prompts, replies, strict=True)]
    )


def test_logprobs_of_a_row_that_fills_the_model(engines):
    vllm, tree, _ = engines
    assert_same_logprobs(vllm, tree, [Sample(tuple(range(10, 130)), tuple(range(20, 28))), Sample((5, 6), (7,))])


def test_more_seeded_prompts_than_one_pass_holds(engines):
    """A CPU build of vLLM crashes if it splits a seeded prompt between two passes."""
    prompts = [Prompt(str(number), (5 + number, *range(10, 100))) for number in range(100)]
    assert [len(replies) for replies in engines[0].generate(prompts, [SamplingParams("sample", 2)])] == [2] * 100


def test_samples_are_seeded_and_hold_no_marker(engines):
    vllm, tree, _ = engines
    prompts = [Prompt(name, prompts_for(tree.renderer)[1].tokens) for name in "ab"]
    first, again, other = (vllm.generate(prompts, [SamplingParams("sample", 20, seed=seed)]) for seed in (0, 0, 1))
    assert first == again != other
    assert first[0] != first[1]
    assert not {token for replies in first for reply in replies for token in reply} & vllm.banned


def test_a_synced_engine_equals_a_fresh_one(engines, tmp_path):
    vllm, tree, path = engines
    prompt = prompts_for(tree.renderer)[-1]
    row = Sample(prompt.tokens, tree.renderer.reply("banana"))
    assert vllm.generate([prompt], [SamplingParams()]) != [[row.reply]]  # and fills the prefix cache
    model = LanguageModel.load(path, PROMPT_FORMAT, FP32)
    network, optimiser = Network(model.lm, model.flat), torch.optim.Adam(model.lm.parameters(), 5e-3)
    for _ in range(40):
        optimiser.zero_grad()
        (-network(pack([[row]], FP32.device), ForwardRequest())["logprobs"].mean()).backward()
        optimiser.step()
    model.save(tmp_path)
    shutil.copy(path / "offrl.json", tmp_path)
    before = vllm.checksum()
    vllm.sleep()  # which on a CPU frees nothing, but does stop it until it is woken
    vllm.load_weights(path)
    assert vllm.checksum() == before
    vllm.load_weights(tmp_path)
    assert vllm.checksum() != before
    assert vllm.generate([prompt], [SamplingParams()]) == [[row.reply]]
    assert_same_logprobs(vllm, TreeDecoder(tmp_path, FP32), [row, Sample(prompt.tokens, (5, 6, 7))])
    vllm.load_tensors(stored_weights(path), stored_weights(tmp_path))
    assert vllm.checksum() == before
    assert_same_logprobs(vllm, tree, [row])


@pytest.mark.parametrize("family", ON_VLLM)
def test_each_family_gives_the_tree_decoders_replies_and_goes_on_to_a_smaller_vocabulary(
    family, tiny_model, tmp_path, caplog
):
    formats = {"dt": PROMPT_FORMAT, "tf": PromptFormat(max_new_tokens=8)}
    sources = {"dt": tiny_model(family, spread=0.15), "tf": tiny_model(family, spread=0.1)}
    caplog.set_level(logging.INFO)
    for label, prompt_format in formats.items():
        path = tiny.exported(sources[label], tmp_path / label, prompt_format)
        vllm = open_engine(path, EngineConfig(VLLM, True), FP32)
        tree = TreeDecoder(path, FP32)
        prompts = prompts_for(tree.renderer)[:3]
        replies = tree.generate(prompts, [SamplingParams()])
        assert vllm.generate(prompts, [SamplingParams()]) == replies
        assert_same_logprobs(vllm, tree, [Sample(prompts[-1].tokens, replies[-1][0])])
        del vllm
    assert caplog.messages.count("Starting vLLM") == (2 if family == "gpt-oss" else 1)  # which it reloads wrongly
    assert re.search(rf"\| {FAMILIES[family]} \| \w+ \| yes \| yes \|", MANUAL.read_text())


def test_in_bf16_the_output_layer_is_computed_in_fp32(tiny_model, tmp_path):
    path = tiny.exported(tiny_model(spread=0.15), tmp_path, PROMPT_FORMAT)
    engine = VllmEngine(path, Hardware.detect("bf16"), EngineConfig(VLLM, True, beams=100))
    (output,) = engine.ask([(5, 6, 7)], max_tokens=1, temperature=0, logprobs=200)
    found = [entry.logprob for entry in output.outputs[0].logprobs[0].values()]
    assert len(set(found)) == len(found)  # in bf16, dozens would tie


def test_in_process_training_follows_vllm_and_a_sync_that_loads_nothing_is_caught(toy_job, tmp_path, monkeypatch):
    """vLLM makes a process group, which must not be taken for DeepSpeed's."""
    methods = {"grpo": {"rounds": 2, "lr": 1e-6, "lora": {}, "overlap": True}}
    job = toy_job(tmp_path, methods=methods, compute={"engine": "vllm"})
    with monkeypatch.context() as patch, pytest.raises(UserError, match="still holds the old ones"):
        patch.setattr(VllmEngine, "load_tensors", lambda *_: None)
        offrl.run(job)
    if not torch.distributed.is_initialized():  # vLLM's own may have ended with its engine
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    assert offrl.run(job, ["evaluate.top_k=1"])["training"]["grpo"][0]["sync_gap"] < 1e-3


def test_the_logprobs_of_fresh_samples_cost_no_second_pass_and_a_sleeping_engine_wakes_to_close(tiny_model, tmp_path):
    path = tiny.exported(tiny_model(spread=0.15), tmp_path, PROMPT_FORMAT)
    vllm, tree = VllmEngine(path, FP32, EngineConfig(VLLM, True, keeps_logprobs=True)), TreeDecoder(path, FP32)
    prompt = prompts_for(tree.renderer)[3]
    (replies,) = vllm.generate([prompt], [SamplingParams("sample", 4)])
    vllm._generate = None
    assert_same_logprobs(vllm, tree, [Sample(prompt.tokens, reply) for reply in replies])
    vllm.sleep()
    vllm.close()
    assert not vllm._llm.llm_engine.is_sleeping()


def test_a_sync_to_several_workers_goes_through_files(tiny_model, tmp_path, monkeypatch):
    paths = [tiny.exported(tiny_model(spread=s), tmp_path / str(s), PROMPT_FORMAT) for s in (0.15, 0.1)]
    vllm, sent = VllmEngine(paths[0], FP32, EngineConfig(VLLM, True)), []
    vllm._setup = FP32, EngineConfig(VLLM, True, devices=2)
    call = vllm._llm.collective_rpc
    monkeypatch.setattr(vllm._llm, "collective_rpc", lambda name, args: sent.append(args[0]) or call(name, args=args))
    vllm.load_tensors(stored_weights(paths[1]), stored_weights(paths[0]))
    assert list(map(type, sent)) == [str]
    assert_same_logprobs(vllm, TreeDecoder(paths[1], FP32), [Sample((5, 6), (7, 8, 9))])


def test_the_doctor_starts_it_and_times_it(tmp_path):
    from offrl.core.storage.folder import Folder
    from offrl.models.devices import DeviceSpec
    from offrl.pipeline.rehearsal.node_checks import check_node

    found = {finding.name: finding for finding in check_node(DeviceSpec("fp32"), Folder.at(tmp_path))}
    assert not any(finding.failed for finding in found.values()), found
    assert "turns of five samples a second" in found["vLLM"].text
