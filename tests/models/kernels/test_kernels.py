"""The GPU path against the plain one. Without a GPU it runs under Triton's interpreter: `make test-kernels`."""

import json
import logging
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from offrl.models import fast_paths
from offrl.models.decoding.interface import SamplingParams
from offrl.models.decoding.seats import Seats
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.decoding.vocabulary import FusedVocabulary, Vocabulary
from offrl.models.hardware import CPU, Hardware
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.rewards.bertscore import BertScore
from offrl.rewards.encoders import Encoder
from tests.models.test_decoding import SEARCHES, prompts_for
from tests.models.test_gpu import DIALOGUES, PAIRS, learner_on
from tests.support import tiny

pytestmark = pytest.mark.kernels
HERE = Hardware.detect("fp32")
SHORT = PromptFormat(max_new_tokens=6)


@pytest.fixture(autouse=True)
def outcomes():
    if not fast_paths.has_kernels(HERE.device):
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    fast_paths.outcomes.clear()
    return fast_paths.outcomes


def passed(outcomes):
    assert not any(outcomes.values()), outcomes
    return {name for name, _ in outcomes}


@contextmanager
def plain_paths():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        yield


def exported(tiny_model, path, family):
    with plain_paths():
        return tiny.exported(tiny_model(family, spread=0.15), path, SHORT, end_bias=6)


@pytest.mark.parametrize("family", ["gpt2", "llama", "sliding", "gemma2", "gpt-oss", "qwen3.5"])
def test_replies_equal_the_plain_paths_while_seats_change_hands(tiny_model, tmp_path, family, outcomes):
    path = exported(tiny_model, tmp_path, family)
    searches = SEARCHES if family in ("gpt2", "llama") else SEARCHES[1:2]
    with plain_paths():
        plain = TreeDecoder(path, CPU)
        prompts = prompts_for(plain.renderer)[2:9]
        expected = plain.generate(prompts, searches)
    fast = TreeDecoder(path, HERE, cache_bytes=150_000)
    assert fast._size(searches, prompts, 1000).seats < len(prompts)
    with torch.inference_mode():
        assert fast.decoder.has_fixed_steps(4) == (family != "qwen3.5")
    assert fast.generate(prompts, searches) == expected
    assert {"cached attention", "choosing tokens"} <= passed(outcomes)


def test_the_server_suggests_what_it_does_on_the_plain_path(tiny_model, tmp_path, outcomes):
    import offrl

    path = exported(tiny_model, tmp_path, "llama")
    chat = [{"role": "user", "content": "my lamp"}]
    with plain_paths():
        expected = offrl.load(path, facts="keep", device="cpu").suggest(chat, 2)
    assert offrl.load(path, facts="keep").suggest(chat, 2) == expected
    assert "cached attention" in passed(outcomes)


@pytest.mark.parametrize("family", ["gpt2", "llama", "sliding"])
def test_the_gradient_equals_the_plain_paths(tiny_model, tmp_path, family, outcomes):
    def gradient(hardware):
        learner = learner_on(path, hardware)
        learner.accumulate(learner.batch(DIALOGUES[:2]), 0)
        return torch.cat([parameter.grad.flatten().cpu() for parameter in learner.network.parameters()])

    path = exported(tiny_model, tmp_path, family)
    with plain_paths():
        expected = gradient(CPU)
    torch.testing.assert_close(gradient(HERE), expected, atol=1e-5, rtol=0)
    assert passed(outcomes) == {"fused attention", "the fused loss"}


def test_scores_equal_the_plain_paths(tiny_encoder, outcomes):
    encoder = Encoder(str(tiny_encoder), 2, 0.0)
    found = BertScore(encoder, HERE)(PAIRS)
    assert passed(outcomes) == {"fused attention", "unpadded encoding"}
    with plain_paths():
        assert found == pytest.approx(BertScore(encoder, CPU)(PAIRS), abs=1e-5)


def test_a_whole_block_of_banned_tokens_is_never_chosen():
    banned = torch.arange(100, 300, device=HERE.device)
    plain, fused = Vocabulary(4200, banned), FusedVocabulary(4200, banned)
    logits = fast_paths.noise(torch.empty(0, device=HERE.device), 40, 4200).index_fill_(1, banned, 9)
    uniforms = torch.linspace(1e-6, 1, 40, device=HERE.device)[:, None]
    torch.testing.assert_close(fused.best(logits.clone(), 8), plain.best(logits.clone(), 8))
    assert torch.equal(fused.draw(logits.clone(), uniforms, 0.5), plain.draw(logits.clone(), uniforms, 0.5))


@pytest.mark.parametrize("fault", ["differs", "cannot start"])
def test_a_kernel_that_fails_is_named_once_and_the_plain_path_answers(tiny_model, tmp_path, fault, monkeypatch, caplog):
    def broken(query, *_):
        if fault == "cannot start":
            raise RuntimeError("no kernel image")
        return query

    path = exported(tiny_model, tmp_path, "llama")
    monkeypatch.setattr("offrl.models.kernels.slot_attention.slot_attention", broken)
    with plain_paths():
        plain = TreeDecoder(path, CPU)
        prompts = prompts_for(plain.renderer)[:2]
        expected = plain.generate(prompts, SEARCHES)
    assert TreeDecoder(path, HERE).generate(prompts, SEARCHES) == expected
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert f"cached attention {fault}" in warning


class Operators(TorchDispatchMode):
    """Each operator with its arguments, where a tensor counts by its shape and type. A graph replays exactly these."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        def described(value):
            if isinstance(value, list | tuple):
                return [described(each) for each in value]
            return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value

        self.seen.append((function.__name__.split(".")[0], described([*arguments, *(options or {}).values()])))
        return function(*arguments, **(options or {}))

    def waits(self):
        """Those whose result is a number or decides a shape, and for which the host of a GPU must wait."""
        reads = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select", "repeat_interleave"}
        masked = [name for name, given in self.seen if name.startswith("index") and "torch.bool" in str(given[1])]
        return masked + [name for name, _ in self.seen if name in reads or "unique" in name]


@pytest.fixture
def only_our_operators(monkeypatch):
    """Leaves out the interpreter's own copies. A read through NumPy or a list is no operator, so it is made one."""
    from triton.runtime.interpreter import GridExecutor

    def unseen(*arguments, launch=GridExecutor.__call__, **options):
        with _disable_current_modes():
            return launch(*arguments, **options)

    monkeypatch.setattr(GridExecutor, "__call__", unseen)
    for name in ("numpy", "tolist"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: (self.equal(self), read(self))[1])


@pytest.mark.skipif(HERE.is_gpu, reason="there the graph itself is compared with the step")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams("beam", 3), SamplingParams("sample", 3)])
def test_every_decoding_step_is_the_same_graph(tiny_model, tmp_path, family, sampling, monkeypatch, only_our_operators):
    steps, state, step = [], [], Seats.step

    def watched(seats):
        with Operators() as operators:
            step(seats)
        steps.append(operators)
        held = [*vars(seats).values(), *vars(seats.search).values(), *seats._cache.stores.values()]
        state.append([each.data_ptr() for each in held if isinstance(each, torch.Tensor)])

    decoder = TreeDecoder(exported(tiny_model, tmp_path, family), HERE, cache_bytes=50_000)
    monkeypatch.setattr(Seats, "step", watched)
    decoder.generate(prompts_for(decoder.renderer)[:5], [sampling])
    assert len(steps) > SHORT.max_new_tokens  # so seats have changed hands
    assert all(each.seen == steps[0].seen for each in steps)
    assert all(addresses == state[0] for addresses in state)
    assert steps[0].waits() == []
    assert "lift_fresh" not in dict(steps[0].seen)  # a tensor made from Python's values would be a copy from the host


def test_a_later_call_keeps_its_seats_and_follows_new_seeds_and_weights(tiny_model, tmp_path):
    from offrl.models.mapped import stored_weights

    path = exported(tiny_model, tmp_path / "first", "llama")
    with plain_paths():
        other = tiny.exported(tiny_model("llama", spread=0.1), tmp_path / "other", SHORT)
        plain = TreeDecoder(other, CPU)
        prompts, sampling = prompts_for(plain.renderer)[:2], SamplingParams("sample", 2, seed=1)
        expected = plain.generate(prompts, [sampling])
    decoder = TreeDecoder(path, HERE)
    decoder.generate(prompts, [replace(sampling, seed=0)])
    (kept,) = decoder._kept.values()
    decoder.load_tensors(stored_weights(other), {})
    assert decoder.generate(prompts, [sampling]) == expected
    assert next(iter(decoder._kept.values()))[0] is kept[0]


def test_an_update_never_makes_the_host_wait(tiny_model, tmp_path, only_our_operators):
    learner = learner_on(exported(tiny_model, tmp_path, "llama"), HERE)
    learner.step(DIALOGUES[:1], 0, 0)
    batch = learner.batch(DIALOGUES[:1])
    with Operators() as operators:
        learner.update(batch, 0, 0)
    assert operators.waits() == []


def test_the_kernels_compile_for_an_a100_and_an_h100():
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    printed = subprocess.check_output([sys.executable, "-m", "tests.models.kernels.compile"], env=variables, text=True)
    assert len(printed.splitlines()) == 2 * 2 * 6


def test_the_doctor_names_a_kernel_that_fails_and_still_times_each_stage(tmp_path, monkeypatch):
    from offrl.core.storage.folder import Folder
    from offrl.models.devices import DeviceSpec
    from offrl.pipeline.rehearsal.node_checks import check_node

    monkeypatch.setattr("offrl.models.kernels.slot_attention.slot_attention", lambda query, *_: query)
    found = check_node(DeviceSpec("fp32", HERE.is_gpu), Folder.at(tmp_path))
    assert [finding.name for finding in found if finding.failed] == ["cached attention"]
    assert {"fused attention", "the fused loss", "choosing tokens", "store"} <= {finding.name for finding in found}
    assert sum("a second" in finding.text for finding in found) == 4


@pytest.mark.long
def test_the_main_job_on_real_chats_gives_the_plain_paths_replies(toy_job, tiny_model, real_data, tmp_path):
    """On Ray, as planned for one GPU. The models are tiny, since the interpreter runs a kernel a block at a time."""
    from offrl.core.storage.folder import Folder

    job = toy_job("", data={"path": str(real_data / "abcd"), "limit": {"train": 4, "dev": 1, "test": 1}})
    job |= {"context": {"window": 64, "max_new_tokens": 5}, "candidates": {"count": 2}}
    job |= {"base": {"epochs": 6, "lr": 1e-2, "validate_every": 6}, "evaluate": {"top_k": 2, "perplexity": None}}
    job["methods"] = {"dt": {"epochs": 1, "edges": "quantile"}, "quark": {"rounds": 2, "edges": "quantile"}}
    job["reward"]["kind"] = "bertscore"
    job["compute"] = {"precision": "fp32", "gpus": 1, "engine": "tree", "rehearsal": not HERE.is_gpu}

    def replies(name, *overrides):
        (tmp_path / "job.yaml").write_text(json.dumps(job | {"out": str(tmp_path / name)}))
        command = [sys.executable, "-m", "offrl", "run", tmp_path / "job.yaml", *overrides]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0 and "fast path" not in done.stderr, done.stderr
        stages = Folder.at(tmp_path / name / "stages")
        shards = [
            name for name in stages.sizes() if name.endswith(".parquet") and name.startswith(("generate", "quark"))
        ]
        return {name: stages.read_table(name, ["tokens"])[0].to_pylist() for name in shards}

    found = replies("tuned")
    with plain_paths():
        expected = replies("plain", "compute.rehearsal=true")
    assert found == expected
    assert len({tuple(reply or ()) for shard in found.values() for reply in shard}) > 3  # or equality would say little
    assert (tmp_path / "tuned/report.html").exists()
