"""Tiny random models, built without a download."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from offrl.corpus.dialogue import Dialogue, Message
from offrl.corpus.synthetic import synthetic_dialogues
from offrl.models.card import Card
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.tokens.markup import Markup
from tests.support import toy


def chat(*texts, id="chat"):
    """The customer speaks first."""
    return Dialogue(id, tuple(Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)))


def _bpe(special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [m.content for d in synthetic_dialogues(10) for m in d.messages] + [*toy.REPLIES, *toy.QUESTIONS] * 50
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def language_model(path, family="gpt2", positions=128, spare_rows=0, spread=0.02, width=64, layers=2):
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=_bpe(["<eos>"]), eos_token="<eos>")
    common = {
        "vocab_size": len(tokenizer) + spare_rows,
        "initializer_range": spread,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    rotary = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    rotary |= {"num_key_value_heads": 1, "max_position_embeddings": positions, **common}
    config = {
        "gpt2": lambda: hf.GPT2Config(n_embd=width, n_layer=layers, n_head=2, n_positions=positions, **common),
        "llama": lambda: hf.LlamaConfig(**rotary),
        "sliding": lambda: hf.MistralConfig(sliding_window=8, **rotary),
        "alibi": lambda: hf.BloomConfig(hidden_size=32, n_layer=2, n_head=2, **common),
    }[family]()
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def encoder(path):
    """It declares no maximum length."""
    bpe = _bpe(["<s>", "<pad>", "</s>"])
    bpe.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    hf.PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="<pad>").save_pretrained(path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    hf.RobertaModel(hf.RobertaConfig(vocab_size=400, max_position_embeddings=66, **sizes)).save_pretrained(path)
    return path


def exported(source, path, markup=None, end_bias=0.0):
    """`end_bias` leans a GPT-2 toward the end marker, so that its replies have many lengths."""
    markup = markup or Markup(max_new_tokens=8)
    model = LanguageModel.load(source, markup, CPU)
    if end_bias:
        weight = model.lm.get_output_embeddings().weight.data
        weight[model.renderer.end] *= end_bias
    model.save(path)
    Card("tf", markup).write(path)
    return path
