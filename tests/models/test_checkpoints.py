"""Every weight comes from the checkpoint, and every token from the template, or the model is refused."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.migrations import migrated
from offrl.data.dialogue import Message
from offrl.models.cross_encoder import CrossEncoder
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel, load_causal, require_loadable
from offrl.models.sources import model_identity, require_model
from offrl.models.tokens.chat import ChatRenderer
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.pipeline.revisions import Revisions
from offrl.rewards.bertscore import BertScore
from offrl.rewards.encoders import Encoder
from offrl.suggest.searches import Spellings
from offrl.training.tracker.tracker import Tracker
from tests.support import tiny


def load(source):
    return LanguageModel.load(source, PromptFormat(), CPU)


def rewritten(source, path, change):
    shutil.copytree(source, path)
    save_file(change(load_file(path / "model.safetensors")), path / "model.safetensors", {"format": "pt"})
    return path


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_weights_under_other_names_are_refused_by_every_loader(tiny_model, tiny_encoder, tiny_cross_encoder, tmp_path):
    loaders = [
        (tiny_model(), load),
        (tiny_model(), require_loadable),
        (tiny_model(), lambda path: load_causal(path, CPU)),
        (tiny_encoder, lambda path: BertScore(Encoder(str(path), 1, 0.0), CPU)),
        (tiny_cross_encoder(), lambda path: CrossEncoder(path, 32)),
        (tiny.t5(tmp_path / "t5"), lambda path: Tracker(path, None, 32)),
    ]
    for number, (source, loader) in enumerate(loaders):
        compiled = rewritten(source, tmp_path / str(number), lambda w: {f"_orig_mod.{k}": v for k, v in w.items()})
        with pytest.raises(UserError, match=r"^[^\n]*lacks \d+ weight[^\n]*_orig_mod[^\n]*$"):
            loader(compiled)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "lm_head.weight"}, "lacks 1 weight.*lm_head"),
        (lambda w: w | {"model.norm.weight": torch.ones(3)}, r"model.norm.weight as \[3\]"),
        (lambda w: w | {"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(2, 64)}, "would be ignored"),
    ],
)
def test_one_wrong_weight_is_enough(tiny_model, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        load(rewritten(tiny_model("llama"), tmp_path / "model", change))


def test_only_a_selector_that_is_yet_to_be_trained_may_lack_its_pooler_or_head(tiny_cross_encoder):
    CrossEncoder(tiny_cross_encoder("roberta"), 32)
    for family, lacks in {"roberta": "pooler", "bert": "head.safetensors"}.items():
        with pytest.raises(UserError, match=lacks):
            CrossEncoder(tiny_cross_encoder(family), 32, trained=True)


def test_a_quantised_or_cut_checkpoint_and_a_missing_tokenizer_are_refused(tiny_model, tmp_path):
    for family in ("gpt2", "llama"):
        folder = shutil.copytree(tiny_model(family), tmp_path / family, ignore=shutil.ignore_patterns("tokenizer*"))
        with pytest.raises(UserError, match="tokenizer"):
            load(folder)
    folder = shutil.copytree(tiny_model(), tmp_path / "whole")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(UserError, match="Cannot load"):
        load(folder)
    edit(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    for check in (load, lambda path: require_model(str(path), "model")):
        with pytest.raises(UserError, match="is quantised"):
            check(folder)


def test_an_adapter_is_merged_into_its_base_model(tiny_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = shutil.copytree(tiny_model("llama", template="plain"), tmp_path / "base")
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), config)
    adapter = tmp_path / "adapter"
    adapted.save_pretrained(adapter)
    require_model(str(adapter), "model")
    model = load(adapter)
    assert all(parameter.requires_grad for parameter in model.lm.parameters())
    model.save(tmp_path / "saved")
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(ids).logits, adapted(ids).logits
    )

    before = model_identity(str(adapter))
    edit(base / "config.json", rms_norm_eps=1e-3)
    assert model_identity(str(adapter)) != before
    edit(adapter / "adapter_config.json", target_modules=["q_proj", "k_proj"])
    with pytest.raises(UserError, match="Cannot merge"):
        load(adapter)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    edit(base / "adapter_config.json", target_modules=["q_proj", "v_proj"])
    with pytest.raises(UserError, match="both a model and an adapter"):
        load(base)


def test_lora_trains_an_end_token_that_the_model_never_learnt(tiny_model, caplog):
    def trained_rows(end_bias):
        model = load(tiny_model("llama", template="plain"))
        bias = torch.zeros(model.vocabulary).index_fill(0, torch.tensor(model.renderer.end), end_bias)
        model.lm.lm_head.bias = torch.nn.Parameter(bias)
        model.warn_unless_it_ends()
        return {merge.rows for merge in model.adapted(2, 2).adapter.merges()}

    assert (trained_rows(9), caplog.text) == ({()}, "")
    assert trained_rows(-9) == {(), (1, 2)}
    assert "<|close|>" in caplog.text


_EACH = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"
SPACED = _EACH % ("{{ '[Q] ' + m.content + ' [A]' if m.role == 'user' else ' ' + m.content + '<eos>' }}", "")
NEXT_ROLE = _EACH % ("<|{{ m.role }}|>{{ '\n' + m.content }}", "<|assistant|>")
LAST_QUESTION = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<|user|>"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}<|close|>"
    "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}"
)
ASKED = [Message("user", "my kettle leaks"), Message("assistant", "Sorry about it"), Message("user", "my kettle")]
TEMPLATE = PromptFormat(template=True, roles=("user", "assistant", "system"))


def tokenizer_with(template, pieces=False):
    """With `pieces`, as in SentencePiece, a text's first word gets a leading space."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    if pieces:
        bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        bpe.decoder = decoders.Metaspace(prepend_scheme="first")
    special = ["<eos>", "<|open|>", "<|close|>", "<|user|>", "<|assistant|>"]
    alphabet = [*map(chr, range(33, 127)), "\n", "Ċ", "Ġ"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator([*(message.content for message in ASKED), "so Sorry"] * 9, trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<eos>", chat_template=template)


@pytest.mark.parametrize("pieces", [False, True])
@pytest.mark.parametrize("template", [SPACED, NEXT_ROLE, tiny.TEMPLATES["plain"]], ids=["space", "next role", "line"])
def test_a_reply_has_the_templates_own_tokens_and_end(template, pieces):
    tokenizer = tokenizer_with(template, pieces)
    renderer = ChatRenderer(tokenizer, TEMPLATE, 1024)
    (row,) = renderer.trunk(ASKED)
    messages = [message.as_dict() for message in ASKED]
    assert list(row.prompt) == tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(messages)["input_ids"]
    assert [*row.prompt, *row.reply] == whole[: len(row.prompt) + len(row.reply)]
    assert renderer.decode(row.reply) == "Sorry about it"
    assert renderer.end not in renderer.encode("a <eos> <|user|> <|close|>")
    spellings = Spellings(renderer)
    assert "".join(spellings.texts[token] for token in row.reply).startswith(spellings.begun("Sorry").pending)


def test_the_system_prompt_stays_when_the_agent_spoke_last():
    renderer = ChatRenderer(tokenizer_with(LAST_QUESTION), TEMPLATE, 1024)
    contexts = renderer.contexts([Message("system", "Be kind."), *ASKED])
    assert [renderer.decode(each).count("Be kind.") for each in contexts[1:]] == [1] * 4


def test_a_stored_model_keeps_the_tokens_that_it_was_trained_on():
    saved = migrated("offrl.json", {"format": 1, "method": "tf", "markup": {"template": True, "reply_header": True}})
    earlier = replace(TEMPLATE, **saved["prompt_format"])
    tokenizer = tokenizer_with(NEXT_ROLE)
    reply = ChatRenderer(tokenizer, earlier, 1024).reply("Sorry")
    assert tokenizer.convert_ids_to_tokens(list(reply)) == ["Sorry", "<eos>"]


def test_a_model_with_no_token_to_ban_decodes(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model(), tmp_path / "source")
    (source / "chat_template.jinja").write_text(_EACH % ("{{ m.content }}<eos>", ""))
    decoder = TreeDecoder(tiny.exported(source, tmp_path / "model"), CPU)
    assert decoder.renderer.banned(decoder.renderer.size) == []
    assert decoder.generate([Prompt("a", (5, 6))], [SamplingParams()])[0]


def test_a_hubs_model_counts_by_its_commit(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    repository = tmp_path / "cache/models--team--model"

    def publish(commit):
        for name, content in {f"snapshots/{commit}/config.json": "{}", "refs/main": commit}.items():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            (repository / name).write_text(content)

    def identity(*runs, name="team/model"):
        revisions = Revisions([Folder.at(tmp_path / run) for run in runs])
        found = revisions.identity(name)
        revisions.record()
        return found

    publish("old")
    assert identity("a") == "team/model"  # as in a run that recorded none
    publish("new")
    assert identity("a") == identity("b", "a") == "team/model@new"
    assert "team/model@old" in caplog.text
    assert identity("a", name="team/model@old") == identity("c") == "team/model"
    assert len(Revisions([Folder.at(tmp_path / run) for run in "ac"]).homes) == 1
    shutil.rmtree(repository)
    assert identity("a") == "team/model@new"
