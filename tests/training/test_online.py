"""Weight syncs and the first step of on-policy training."""

import json

import pytest
import torch

import offrl
from offrl.core.errors import UserError
from offrl.data.dialogue import Example
from offrl.models.decoding.interface import EngineConfig, Prompt, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.devices import DeviceSpec
from offrl.models.hardware import CPU, Hardware
from offrl.models.tokens.tree import Sample
from offrl.pipeline.runner import InProcess
from offrl.training.backend import Optimisation
from offrl.training.methods.on_policy import truncated_weights
from offrl.training.rl.rollout_pool import RolloutPool
from offrl.training.rl.weight_sync import FolderUpdate, TensorUpdate, WeightTransport
from offrl.training.rl.workers import GeneratorWorker
from tests.support import tiny, toy
from tests.support.steps import PROMPT_FORMAT, build, scored_shard, task_of

PROBE = [Sample((5, 6), (7, 8, 9))]


@pytest.fixture
def pool():
    with InProcess().actors(None, lambda: GeneratorWorker(DeviceSpec("fp32"), EngineConfig())) as generators:
        yield RolloutPool(generators, [])


def test_a_generator_follows_each_sync(pool, toy_run):
    for label, reply in [("tf", toy.USUAL), ("tf_top", toy.GOOD), ("dt", toy.GOOD), ("tf", toy.USUAL)]:
        folder = toy_run / "models" / label
        assert pool.sync([FolderUpdate.of(folder)], 1, PROBE, TreeDecoder(folder, CPU).logprobs(PROBE)) < 1e-6
        batch = pool.generators[0].call("generate", [Example(tiny.chat("parcel late", "x"))], SamplingParams())
        assert batch.examples[0].generated()[0][0].text == reply


def test_a_gap_after_a_sync_stops_the_run(pool, toy_run):
    with pytest.raises(UserError, match="differ from the learner's"):
        pool.sync(
            [FolderUpdate.of(toy_run / "models/tf")],
            1,
            PROBE,
            TreeDecoder(toy_run / "models/tf_top", CPU).logprobs(PROBE),
        )


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_the_ratio_is_one_before_any_update(toy_job, tiny_model, tmp_path, kind):
    model = tiny.language_model(tmp_path / "model")
    assert json.loads((model / "config.json").read_text())["resid_pdrop"] == 0.1
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 5}')
    methods = {kind: {"lr": 0, "temperature": 0.7, "rounds": 1, "samples": 4}}
    job = toy_job(tmp_path / "run", model=str(model), base={"epochs": 1, "lr": 0}, methods=methods)
    (first,) = offrl.run(job, ["evaluate.top_k=1"])["training"][kind]
    assert [first["ratio"], first["reply_kl"], first["clip_fraction"]] == pytest.approx([1, 0, 0], abs=1e-5)
    assert first["cut_off"] > 0.9


def test_warnings_say_what_to_change(tiny_model, tmp_path):
    source = tiny.exported(tiny_model(), tmp_path / "model", PROMPT_FORMAT)
    method = build(source, "grpo", scored_shard(tmp_path, TreeDecoder(source, CPU).renderer))[0].objective
    healthy = {"reply_kl": 1, "clip_fraction": 0.1, "cut_off": 0, "tied_groups": 0.2}
    assert method.health_warnings(healthy) == []
    for name, setting in {"reply_kl": "`kl`", "clip_fraction": "`passes`", "tied_groups": "continuous"}.items():
        assert setting in method.health_warnings(healthy | {name: 99})[0]


def test_ilqls_reward_lands_once_even_for_an_empty_context_or_reply(tiny_model, tmp_path):
    from offrl.data.dialogue import Candidate, Dialogue, Message
    from offrl.models.tokens.packing import pack

    source = tiny.exported(tiny_model(), tmp_path / "model", PROMPT_FORMAT)
    learner, _ = build(source, "ilql", scored_shard(tmp_path, TreeDecoder(source, CPU).renderer))
    replies = [Candidate(0, rank, text, bertscore=1) for rank, text in enumerate(["", "ok", "z" * 500])]
    packed = pack(learner.objective.groups(Example(Dialogue("d", (Message("assistant", "hi"),)), tuple(replies))))
    assert (len(packed.samples), learner.objective.builder.dropped) == (2, 1)
    assert packed.nodes.min() >= 1
    assert packed.sample_sums(packed.rewards[packed.sample] * packed.last).tolist() == [1, 1]
    assert torch.equal(packed.last, packed.target == learner.objective.builder.renderer.end)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("family", "part", "most"),
    [("gpt2", {}, 1), ("llama", {"top_layers": 1}, 0.5), ("llama", {"lora": {"rank": 1}}, 0.03)],
)
def test_an_engine_that_is_sent_only_the_trained_tensors_equals_a_fresh_one(
    tiny_model, tmp_path, family, part, most, precision
):
    source = tiny.exported(tiny_model(family, spread=0.15), tmp_path / "model", PROMPT_FORMAT)
    shard = scored_shard(tmp_path, TreeDecoder(source, CPU).renderer)
    task = task_of(source, "tf_all", shard, {"precision": precision}, optimisation=Optimisation(0.01), **part)
    transport = WeightTransport(task.model, task.metadata)
    generator = GeneratorWorker(DeviceSpec(precision), EngineConfig())
    first = transport.prepare(task.learner.weights())
    before = generator.sync(first, 0, PROBE).logprobs
    dataset = task.dataset(0)
    task.learner.step(task.learner.share(dataset, list(dataset.indices())), 0.01, 0)
    (update,) = transport.prepare(task.learner.weights(frozen=False))
    after = generator.sync([update], 1, PROBE).logprobs
    task.export(task.learner.weights(), tmp_path / "trained")
    assert before != after == TreeDecoder(tmp_path / "trained", Hardware.detect(precision)).logprobs(PROBE)
    prompts = [Prompt("a", (5, 6))], [SamplingParams("beam", 3)]
    assert generator._engine.generate(*prompts) == TreeDecoder(
        tmp_path / "trained", Hardware.detect(precision)
    ).generate(*prompts)
    assert isinstance(update, TensorUpdate) and update.nbytes < most * first[0].nbytes * (
        2 if precision == "bf16" else 1
    )


def test_overlapped_rounds_are_one_version_behind_are_corrected_and_still_learn(toy_job, toy_run, tmp_path):
    assert truncated_weights(torch.tensor([0.3, 0.5]).log(), torch.tensor([0.2, 0.1]).log()).tolist() == pytest.approx(
        [1.5, 2]
    )
    methods = {"grpo": {"rounds": 6, "lr": 1e-3, "batch": 16, "samples": 8, "overlap": True}}
    rounds = offrl.run(toy_job(tmp_path, methods=methods, reuse=[str(toy_run)]))["training"]["grpo"]
    assert rounds[0]["importance_weight"] == pytest.approx(1, abs=1e-4)
    assert all(each["importance_weight"] != pytest.approx(1, abs=1e-4) for each in rounds[1:3])
    assert toy.first_reply(tmp_path / "models/grpo") == toy.GOOD
    for name in ("tokens_per_second", "share_of_peak", "memory_gb", "generator_tokens_per_second", "scorer_memory_gb"):
        assert rounds[0][name] > 0
    assert all(0 <= rounds[0][f"{role}_idle"] <= 1 for role in ("learner", "generator", "scorer"))
