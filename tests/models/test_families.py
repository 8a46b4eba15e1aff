"""Tiny models with the traits of today's families, against stock transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM

import offrl
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.loading import load_config
from offrl.models.sources import model_identity, require_model
from tests.support import tiny
from tests.support.steps import PROMPT_FORMAT, assert_same_step, build, dataset_of, one_step, scored_shard, task_of

FAMILIES = {
    "gpt2": "GPT-2",
    "llama": "Llama",
    "qwen3": "Qwen3",
    "qwen3.5": "Qwen3.5",
    "qwen3-next": "Qwen3-Next",
    "lfm2": "LFM2",
    "experts": "Qwen3-MoE",
    "sliding": "Mistral",
    "gemma2": "Gemma 2",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "granite": "Granite",
    "cohere": "Command R",
    "gpt-oss": "gpt-oss",
    "narrow": "OPT",
    "alibi": "BLOOM",
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    source = tiny.exported(tiny_model(request.param, spread=0.15), folder / "model")
    return request.param, source, scored_shard(folder, LanguageModel.load(source, PROMPT_FORMAT, CPU).renderer, 3)


def stock(source):
    return AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")


def test_loss_and_gradient_are_the_stock_models_and_the_manual_says_how_it_runs(family):
    name, source, shard = family
    learner, dataset = build(source, "tf_all", shard)
    model = stock(source)
    samples = [sample for index in dataset.indices() for group in dataset.get(*index) for sample in group]
    logits = torch.cat([model(torch.tensor([each.inputs])).logits[0, -len(each.reply) :] for each in samples])
    loss = F.cross_entropy(logits, torch.tensor([token for each in samples for token in each.reply]))
    loss.backward()
    expected = {f"lm.{key}": each.grad for key, each in model.named_parameters() if each.grad is not None}
    assert_same_step(one_step(learner, dataset), (loss.item(), expected))
    manual = (Path(__file__).parents[2] / "docs/guides/models.md").read_text()
    assert f"| {FAMILIES[name]} | {'flat' if learner.network.flat else 'tree'} | yes |" in manual


def test_both_decoders_give_the_stock_models_greedy_reply(family):
    _, source, _ = family
    decoder = TreeDecoder(source, CPU)
    chats = [tiny.chat("my parcel is late " * count).messages for count in (1, 3)]
    prompts = [decoder.renderer.prompt(decoder.renderer.contexts(chat)[-1]) for chat in chats]
    expected = [stock(source).generate(torch.tensor([p]), max_new_tokens=8)[0, len(p) :].tolist() for p in prompts]
    found = decoder.generate([Prompt(str(n), prompt) for n, prompt in enumerate(prompts)], [SamplingParams()])
    assert [list(reply) for (reply,) in found] == expected
    served = offrl.load(source, facts="keep").suggest([message.as_dict() for message in chats[1]], 1)
    assert served[0]["text"] == decoder.renderer.decode(expected[1]).strip()


def test_the_merged_folder_equals_the_base_with_its_adapter(family, tmp_path):
    from peft import PeftModel

    _, source, shard = family
    task = task_of(source, "dt", shard, lora={"rank": 4})
    one_step(task.learner, dataset_of(task))
    task.export(task.learner.weights(), tmp_path)
    base = stock(source)
    base.resize_token_embeddings(task.model.vocabulary)
    ids = torch.tensor([[5, 6, task.model.renderer.rewards[-1], 7, 8]])
    found = [
        model(ids).logits.log_softmax(2)
        for model in (PeftModel.from_pretrained(base, tmp_path / "adapter"), stock(tmp_path))
    ]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "granite", "narrow"], indirect=True)
@pytest.mark.parametrize("kind", ["ilql", "quark", "ppo"])
def test_heads_and_references_give_the_gradient_of_flat_rows(family, kind):
    _, source, shard = family
    assert_same_step(one_step(*build(source, kind, shard)), one_step(*build(source, kind, shard, flat=True)))


def test_a_revision_is_pinned_and_is_part_of_the_fingerprint(downloaded):
    name = downloaded("distilbert/distilgpt2")
    pinned = f"{name}@{Path(try_to_load_from_cache(name, 'config.json')).parent.name}"
    require_model(pinned, "model")
    assert (load_config(pinned).n_layer, model_identity(pinned)) == (6, pinned)
    with pytest.raises(offrl.UserError, match="Cannot load"):
        load_config(f"{name}@{'0' * 40}")


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_runs_only_if_the_job_says_so(toy_job, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    job = toy_job(tmp_path / "run", model=str(folder), methods={}, base={"epochs": 1})
    with pytest.raises(offrl.UserError, match=r"own repository.*compute\.remote_code"):
        offrl.run(job)
    offrl.run(job, ["compute.remote_code=true", "suggest.models=[]"])
    with pytest.raises(offrl.UserError, match="OFFRL_REMOTE_CODE=1"):
        offrl.load(tmp_path / "run/models/tf")
    monkeypatch.setenv("OFFRL_REMOTE_CODE", "1")
    assert offrl.load(tmp_path / "run/models/tf").suggest([{"role": "user", "content": "hi"}], 1)


def test_a_model_that_could_not_be_saved_is_refused_before_training(tiny_model, tmp_path, monkeypatch):
    """peft would adapt a mixture's experts, which the merge has no rule for."""
    monkeypatch.setattr("offrl.models.lora._targets", lambda lm: "all-linear")
    with pytest.raises(offrl.UserError, match="not then saved"):
        task_of(tiny_model("experts"), "tf_all", None, lora={})


def test_for_zero_3_a_model_stays_in_its_files_exact_and_is_still_checked(family, tmp_path):
    name, source, _ = family
    folder = shutil.copytree(source, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))  # as a job in bf16 leaves it
    mapped, whole = (LanguageModel.load(folder, PROMPT_FORMAT, hardware) for hardware in (None, CPU))
    torch.testing.assert_close(mapped.lm.state_dict(), whole.lm.state_dict(), atol=0, rtol=0)
    mixed = stock(source).bfloat16()
    last = [each for each in mixed.get_decoder().parameters() if each.ndim == 2][-1]
    last.data = torch.full(last.shape, 1.001)
    mixed.save_pretrained(folder)
    assert any(
        (each == 1.001).all() for each in LanguageModel.load(folder, PROMPT_FORMAT, None).lm.float().parameters()
    )
    stock(source).bfloat16().save_pretrained(folder)
    mapped = LanguageModel.load(folder, PROMPT_FORMAT, None)
    assert (mapped.lm.dtype, mapped.flat) == (torch.bfloat16, whole.flat)
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line)
    spans = [range(*(int(end, 16) for end in line[0].split("-"))) for line in lines]
    copied = [key for key, value in mapped.lm.named_parameters() if not any(value.data_ptr() in s for s in spans)]
    assert all(".experts." in key for key in copied) if name == "experts" else not copied
