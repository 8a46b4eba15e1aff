"""The GPU path, needing only torch and transformers. Each test also runs on the CPU, where that shows anything."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from offrl.core.errors import PackTooBig, UserError
from offrl.models import tree_layout
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.hardware import CPU, Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.memory import tokens_that_fit
from offrl.models.network import ForwardRequest, Network
from offrl.models.tokens.packing import pack
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import Sample
from offrl.pipeline.rehearsal.random_inputs import Likelihood
from offrl.rewards.bertscore import BertScore
from offrl.rewards.encoders import Encoder
from offrl.training.backend import Optimisation, TorchBackend
from offrl.training.dataset import Dataset
from offrl.training.learner import Learner
from tests.models.test_decoding import SEARCHES, prompts_for
from tests.support import tiny

DIALOGUES = [
    [[Sample(tuple(range(1 + n, 30 + n + 20 * turn)), (5 + n, rank, 9, 7)) for rank in range(9)] for turn in range(4)]
    for n in range(4)
]
PAIRS = [(f"my lamp {'is late ' * n}", f"your tent {n}") for n in range(12)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request):
    return Hardware(torch.device(request.param), torch.float32)


@pytest.fixture(params=["gpt2", "llama"])
def folder(request, tiny_model, tmp_path):
    return tiny.exported(tiny_model(request.param, spread=0.15), tmp_path, end_bias=6)


def learner_on(folder, hardware):
    network = Network(LanguageModel.load(folder, PromptFormat(), Hardware(hardware.device, torch.float32)).lm, False)
    return Learner(network, Likelihood(), TorchBackend(network, Optimisation(0.0), hardware), hardware.device, 4096)


def gradient(learner):
    learner._within_memory(lambda: learner.accumulate(learner.batch(DIALOGUES), 0))
    return torch.cat([parameter.grad.flatten().cpu() for parameter in learner.network.parameters()])


def run_out_above(module, tokens, after=0):
    """Fails as CUDA's allocator does. Returns the sizes that were refused."""
    refused, calls = [], []

    def check(_, inputs):
        calls.append(None)
        if inputs[0].numel() > tokens and len(calls) > after:
            refused.append(inputs[0].numel())
            raise torch.OutOfMemoryError

    module.get_input_embeddings().register_forward_pre_hook(check)
    return refused


def test_a_gpus_attention_blocks_give_the_gradient_of_flat_rows(folder, hardware, monkeypatch):
    flat = learner_on(folder, CPU)
    flat.network.flat = True
    flat.network.lm.set_attn_implementation("sdpa")
    expected = gradient(flat)
    torch.testing.assert_close(gradient(learner_on(folder, hardware)), expected, atol=1e-4, rtol=0)
    monkeypatch.setitem(tree_layout._WIDTH_STEP, "cpu", tree_layout._WIDTH_STEP["cuda"])
    torch.testing.assert_close(gradient(learner_on(folder, hardware)), expected, atol=1e-4, rtol=0)
    rough = gradient(learner_on(folder, Hardware(hardware.device, torch.bfloat16)))
    assert torch.cosine_similarity(rough, expected, 0) > 0.99


def test_replies_and_scores_equal_the_cpus(folder, hardware, tiny_encoder):
    here, there = TreeDecoder(folder, CPU, cache_bytes=1), TreeDecoder(folder, hardware)
    prompts, encoder = prompts_for(here.renderer), Encoder(str(tiny_encoder), 2, 0.0)
    assert there.generate(prompts, SEARCHES[:2]) == here.generate(prompts, SEARCHES[:2])
    rough = BertScore(encoder, Hardware(hardware.device, torch.bfloat16))
    assert rough(PAIRS) == pytest.approx(BertScore(encoder, CPU)(PAIRS), abs=0.01)


def test_a_step_that_runs_out_of_memory_is_split_and_has_the_same_gradient(folder, hardware):
    learner = learner_on(folder, hardware)
    learner.pack_tokens = 400
    refused = run_out_above(learner.network.lm, 150, after=1)  # so part of the gradient has been added
    torch.testing.assert_close(gradient(learner), gradient(learner_on(folder, hardware)), atol=1e-5, rtol=0)
    assert refused
    learner.pack_tokens = 4096
    assert learner.mean_loss(Dataset.in_memory(DIALOGUES)) == pytest.approx(learner.step(DIALOGUES, 0, 0)["loss"])
    run_out_above(learner.network.lm, 3)
    with pytest.raises(UserError, match="single turn"):
        learner.step(DIALOGUES, 0, 0)


def test_workers_that_cannot_drop_a_step_ask_for_a_restart_with_smaller_packs(folder, hardware):
    learner = learner_on(folder, hardware)
    learner.backend.discard = lambda: False  # as DeepSpeed answers
    refused = run_out_above(learner.network.lm, 150)
    with pytest.raises(PackTooBig) as caught:
        learner.step(DIALOGUES, 0, 0)
    assert caught.value.pack_tokens == refused[0] // 2


def test_decoding_and_scoring_split_a_batch_that_runs_out_of_memory(folder, hardware, tiny_encoder):
    decoder, encoder = TreeDecoder(folder, hardware), Encoder(str(tiny_encoder), 2, 0.0)
    prompts, rows, metric = (
        prompts_for(decoder.renderer),
        DIALOGUES[0][0] + DIALOGUES[1][3],
        BertScore(encoder, hardware),
    )
    replies, logprobs = decoder.generate(prompts, SEARCHES), decoder.logprobs(rows)
    refused = run_out_above(decoder.decoder.network.lm, 120), run_out_above(metric.encoder.model, 100)
    assert decoder.generate(prompts, SEARCHES) == replies
    torch.testing.assert_close(decoder.logprobs(rows), logprobs, atol=1e-4, rtol=0)
    assert metric(PAIRS) == pytest.approx(BertScore(encoder, hardware)(PAIRS), abs=1e-5)
    assert all(refused)


@pytest.mark.gpu
def test_cudas_own_allocator_failing_splits_the_step(tiny_model):
    dialogues = [[[Sample((1 + n % 300, 1 + n // 300, *range(100)), (5, 6))]] for n in range(2000)]
    learner = learner_on(tiny_model(), Hardware.detect("fp32"))
    learner.pack_tokens = 1 << 20
    torch.cuda.set_per_process_memory_fraction((1 << 29) / torch.cuda.mem_get_info()[1])
    try:
        assert learner.step(dialogues, 0, 0)["loss"] > 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert learner.pack_tokens < 200_000


def test_the_token_budget_follows_free_memory_and_covers_what_a_pass_keeps(folder):
    large = transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    assert [tokens_that_fit(large, free << 30, 4, True) for free in (1, 20, 60)] == [512, 2048, 8192]
    assert tokens_that_fit(large, 60 << 30, 2, False) == 32768
    network, kept = learner_on(folder, CPU).network, {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    packed = pack([turn for turns in DIALOGUES for turn in turns])
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network(packed, ForwardRequest(logprobs=True))
    each = sum(size for place, size in kept.items() if place not in weights) // len(packed.tree)
    assert tokens_that_fit(network.lm.config, (4 << 30) + 4096 * each, 4, True) <= 4096


@pytest.mark.parametrize(
    "rehearsal", [pytest.param(False, marks=pytest.mark.gpu), pytest.param(True, marks=pytest.mark.long)]
)
def test_grpo_learns_on_ray_with_three_roles_on_one_gpu(toy_job, tmp_path, rehearsal):
    """With DeepSpeed and NCCL, and with vLLM where it is installed."""
    for package in ("ray", "deepspeed", "pydantic"):
        pytest.importorskip(package)
    import offrl

    compute = {"runner": "ray", "gpus": 1, "precision": "bf16", "rehearsal": rehearsal}
    job = toy_job(tmp_path, methods={"grpo": {"rounds": 3, "lr": 1e-3, "batch": 16}}, compute=compute)
    rounds = offrl.run(job, ["evaluate.top_k=2"])["training"]["grpo"]
    assert rounds[-1]["reward"] > rounds[0]["reward"]
    assert max(each["sync_gap"] for each in rounds) < 0.1


@pytest.mark.long
def test_the_gpu_benchmark_needs_only_torch_and_transformers(tmp_path):
    absent = ["pyarrow", "pydantic", "ray", "deepspeed", "psutil", "scipy", "sklearn", "pandas", "accelerate", "peft"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}))\n"
    code += "import tests.conftest, tests.models.test_gpu\n"
    code += "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    command = [sys.executable, "-c", code, "--tiny", f"--out={tmp_path / 'bench.json'}"]
    subprocess.check_call(command, cwd=Path(__file__).parents[2])
    rates = json.loads((tmp_path / "bench.json").read_text())["rates"]
    assert len(rates) == 4
    assert all(min(repeats) > 0 for work in rates.values() for repeats in work.values())
