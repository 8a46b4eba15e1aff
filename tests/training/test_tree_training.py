"""Each fast path in training against its slow twin."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from offrl.models import output_layer
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.network import ForwardRequest, Network
from offrl.models.tokens.packing import pack
from offrl.models.tokens.tree import Sample
from offrl.training.sampled_softmax import VocabSampler
from tests.support import tiny
from tests.support.steps import (
    CASES,
    PROMPT_FORMAT,
    assert_same_step,
    build,
    dataset_of,
    one_step,
    scored_shard,
    task_of,
)


@pytest.fixture(scope="module")
def start(tiny_model, tmp_path_factory):
    def get(family="gpt2"):
        folder = tmp_path_factory.mktemp("start")
        source = tiny.exported(tiny_model(family, spread=0.1), folder / "model")
        return source, scored_shard(folder, LanguageModel.load(source, PROMPT_FORMAT, CPU).renderer)

    return get


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3", "sliding", "alibi"])
def test_loss_and_gradient_equal_those_of_separate_rows_in_stock_transformers(start, family):
    source, shard = start(family)
    learner, dataset = build(source, "tf_all", shard)
    assert learner.network.flat == (family == "alibi")
    stock = AutoModelForCausalLM.from_pretrained(source)
    rows = [row for place in dataset.indices() for turn in dataset.get(*place) for row in turn]
    logits = torch.cat([stock(torch.tensor([row.inputs])).logits[0, -len(row.reply) :] for row in rows])
    loss = F.cross_entropy(logits, torch.tensor([token for row in rows for token in row.reply]))
    loss.backward()
    expected = {f"lm.{name}": parameter.grad for name, parameter in stock.named_parameters()}
    assert_same_step(one_step(learner, dataset), (loss.item(), expected))


@pytest.mark.parametrize("kind", CASES)
def test_neither_trees_nor_micro_batches_nor_chunks_change_a_methods_gradient(start, kind, monkeypatch):
    source, shard = start()
    expected = one_step(*build(source, kind, shard, flat=True))
    assert_same_step(one_step(*build(source, kind, shard)), expected)
    monkeypatch.setitem(output_layer._CHUNK, "cpu", 1200)
    assert_same_step(one_step(*build(source, kind, shard, compute={"pack_tokens": 40})), expected)


def test_a_rows_outputs_do_not_depend_on_its_neighbours(start):
    source, shard = start()
    network = build(source, "ilql", shard)[0].network
    row, long = Sample((5, 6), (7, 8, 9)), Sample(tuple(range(10, 70)), (1, 2))
    alone = network(pack([[row]]), ForwardRequest())
    beside = network(
        pack([[row], [long], [Sample((5, 6), (7, 3))], [Sample((4,), tuple(range(100)))]]), ForwardRequest()
    )
    for name in ("logprobs", "q", "values"):
        torch.testing.assert_close(beside[name][..., :3], alone[name], atol=1e-4, rtol=0)


def test_a_sampled_softmax_is_exact_with_every_column_and_close_with_fewer(start):
    source, shard = start()
    expected = one_step(*build(source, "tf", shard))

    def sampled(size):
        learner, dataset = build(source, "tf", shard)
        learner.vocab_sampler = VocabSampler(size, learner.network.lm.config.vocab_size, dataset)
        return one_step(learner, dataset)

    assert_same_step(sampled(4096), expected)
    loss, gradient = sampled(200)
    flat = (torch.cat([part.flatten() for part in each.values()]) for each in (gradient, expected[1]))
    assert loss != expected[0]
    assert loss == pytest.approx(expected[0], rel=0.01)
    assert F.cosine_similarity(*flat, dim=0) > 0.95


def test_only_the_top_layers_change_when_the_rest_are_frozen(tiny_model):
    model = LanguageModel.load(tiny_model(), PROMPT_FORMAT, CPU)
    model.train_only_top(1)
    trained = {".".join(name.split(".")[1:3]) for name, p in model.lm.named_parameters() if p.requires_grad}
    assert trained == {"h.1", "ln_f.weight", "ln_f.bias"}


@pytest.mark.parametrize("kind", CASES)
def test_bf16_gives_nearly_the_fp32_gradient(start, kind):
    source, shard = start()
    found = one_step(*build(source, kind, shard, compute={"precision": "bf16"}))
    assert_same_step(found, one_step(*build(source, kind, shard)), 0.1)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", ["tf", "dt", "dpo", "ilql", "quark"])
def test_under_lora_neither_trees_nor_recomputing_change_the_gradient(start, family, kind):
    source, shard = start(family)
    expected = one_step(*build(source, kind, shard, flat=True, lora={}))
    learner, dataset = build(source, kind, shard, {"recompute": True}, lora={})
    assert_same_step(one_step(learner, dataset), expected)
    moved = {name for name, change in expected[1].items() if change.any() and name.startswith("lm.")}
    assert {"lora_" in name for name in moved} == {True, False}
    assert all("lora_" in name or "trainable_tokens_delta" in name for name in moved)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_reference_is_the_start_and_the_export_is_the_adapted_model(start, family, tmp_path):
    source, shard = start(family)
    task = task_of(source, "dpo", shard, lora={})
    learner, dataset = task.learner, dataset_of(task)
    one_step(learner, dataset)
    task.export(learner.weights(), tmp_path)
    packed = pack(dataset.get(0, 2))

    def stored(path):
        return Network(LanguageModel.load(path, PROMPT_FORMAT, CPU).lm, False)(packed, ForwardRequest())

    torch.testing.assert_close(learner.ref_model(packed, ForwardRequest()), stored(source), atol=1e-4, rtol=0)
    torch.testing.assert_close(learner.network(packed, ForwardRequest()), stored(tmp_path), atol=1e-3, rtol=0)
    assert (stored(source)["logprobs"] - stored(tmp_path)["logprobs"]).abs().max() > 0.1


@pytest.mark.parametrize("kind", ["tf_top", "dt", "ilql", "quark"])
def test_gold_says_whether_the_agents_replies_train(start, kind):
    source, shard = start()

    def replies(**changes):
        dataset = task_of(source, kind, shard, **changes).dataset(0)
        return sum(len(group) for index in dataset.indices() for group in dataset.get(*index))

    turns = sum(len(example.dialogue.agent_turns) for example in shard.read())
    assert replies(gold=True) - turns == replies(gold=False) > 0


def test_the_control_trains_on_gold_replies_and_no_candidate(start):
    source, shard = start()
    task = task_of(source, "control", shard)
    for example in shard.read():
        learnt = [task.model.renderer.decode(sample.reply) for (sample,) in task.method.groups(example)]
        assert learnt == [example.dialogue.messages[turn].content for turn in example.dialogue.agent_turns]


def test_dpo_without_gold_pairs_only_the_models_own_replies(start):
    source, shard = start()

    def chosen_texts(**changes):
        task = task_of(source, "dpo", shard, **changes)
        task.method.prepare([shard])
        chosen = [sample for each in shard.read() for group in task.method.groups(each) for sample in group[::2]]
        return {task.model.renderer.decode(sample.reply) for sample in chosen}

    golds = {each.dialogue.messages[turn].content for each in shard.read() for turn in each.dialogue.agent_turns}
    assert golds <= chosen_texts(gold=True)
    assert chosen_texts(gold=False)
    assert not golds & chosen_texts(gold=False)
