"""Tiny random models, built without a download."""

import string

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from offrl.data.dialogue import Dialogue, Message
from offrl.data.synthetic import synthetic_dialogues
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.models.tokens.prompt_format import PromptFormat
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


_TURN = "<|open|>{{ m.role }}\n{{ TEXT }}<|close|>\n"
_ASK = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
_END = "{% endfor %}" + _ASK
TEMPLATES = {
    "plain": "{% for m in messages %}" + _TURN.replace("TEXT", "m.content") + "{% endfor %}" + _ASK,
    # Like those that drop earlier reasoning, or move the instructions to the last question.
    "rewriting": "{% for m in messages %}"
    + _TURN.replace("TEXT", "('Answer: ' ~ m.content) if loop.last and m.role == 'user' else m.content | trim")
    + "{% endfor %}"
    + _ASK,
    "dated": "{{ strftime_now('%Y-%m-%d') }}{% for m in messages %}" + _TURN.replace("TEXT", "m.content") + _END,
    "needs a customer": "{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('None') }}"
    "{% endif %}{% for m in messages %}" + _TURN.replace("TEXT", "m.content") + _END,
    "channel": "{% for m in messages %}"
    + _TURN.replace("TEXT", "('<|open|>final ' if m.role == 'assistant' else '') ~ m.content")
    + _END,
    "thinking": "{% for m in messages %}" + _TURN.replace("TEXT", "m.content") + _END.replace("\n", "\n<think>"),
    "quoting": "{% for m in messages %}" + _TURN.replace("TEXT", "m.content | tojson") + _END,
    "alternating": "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    + _TURN.replace("TEXT", "m.content")
    + "{% endfor %}"
    + _ASK,
}


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}


def language_model(path, family="gpt2", positions=128, spare_rows=0, spread=0.02, width=64, layers=2, template=None):
    special = ["<eos>", "<|open|>", "<|close|>"][: 3 if template else 1]
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=_bpe(special), eos_token="<eos>")
    tokenizer.chat_template = TEMPLATES.get(template)
    common = {
        "vocab_size": len(tokenizer) + spare_rows,
        "initializer_range": spread,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    rotary = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    rotary |= {"num_key_value_heads": 1, "max_position_embeddings": positions, **common}
    gemma = rotary | {"head_dim": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    linear = rotary | {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    per_layer = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": common["vocab_size"]}
    config = {
        "gpt2": lambda: hf.GPT2Config(n_embd=width, n_layer=layers, n_head=2, n_positions=positions, **common),
        "llama": lambda: hf.LlamaConfig(**rotary),
        "qwen2": lambda: hf.Qwen2Config(tie_word_embeddings=True, **rotary),
        "qwen3": lambda: hf.Qwen3Config(head_dim=32, **rotary),
        "qwen3.5": lambda: hf.Qwen3_5TextConfig(layer_types=["linear_attention", "full_attention"], **linear),
        "qwen3-next": lambda: hf.Qwen3NextConfig(
            layer_types=["linear_attention", "full_attention"], num_experts=0, **linear
        ),
        "lfm2": lambda: hf.Lfm2Config(layer_types=["conv", "full_attention"], **rotary),
        "sliding": lambda: hf.MistralConfig(sliding_window=8, **rotary),
        "gemma2": lambda: hf.Gemma2Config(attn_logit_softcapping=0.5, final_logit_softcapping=2.0, **gemma),
        "gemma3": lambda: hf.Gemma3Config(text_config=gemma, vision_config=_VISION, mm_tokens_per_image=4),
        "gemma4": lambda: hf.Gemma4TextConfig(final_logit_softcapping=2.0, **per_layer, **gemma),
        "granite": lambda: hf.GraniteConfig(logits_scaling=4.0, attention_multiplier=0.1, **rotary),
        "cohere": lambda: hf.CohereConfig(logit_scale=0.25, **rotary),
        "gpt-oss": lambda: hf.GptOssConfig(num_local_experts=4, num_experts_per_tok=2, **gemma),
        "experts": lambda: hf.Qwen3MoeConfig(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, **rotary),
        "narrow": lambda: hf.OPTConfig(word_embed_proj_dim=16, ffn_dim=32, do_layer_norm_before=False, **rotary),
        "alibi": lambda: hf.BloomConfig(hidden_size=64, n_layer=2, n_head=2, **common),
    }[family]()
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # at its first values, linear attention forgets all but the last token
            parameter.data = torch.linspace(-6, 1, len(parameter))
    model.save_pretrained(path)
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


def exported(source, path, prompt_format=None, end_bias=0.0):
    """`end_bias` leans a GPT-2 toward the end marker, so that its replies have many lengths."""
    prompt_format = prompt_format or PromptFormat(max_new_tokens=8)
    model = LanguageModel.load(source, prompt_format, CPU)
    if end_bias:
        weight = model.lm.get_output_embeddings().weight.data
        weight[model.renderer.end] *= end_bias
    model.save(path)
    ModelMetadata("tf", model.renderer.prompt_format).write(path)
    return path


def _wordpiece(path):
    words = {word for d in synthetic_dialogues(10) for m in d.messages for word in m.content.lower().split()}
    words |= {word for text in (*toy.REPLIES, *toy.QUESTIONS, *toy.ANSWERS.values()) for word in text.split()}
    letters = [piece for letter in string.ascii_lowercase + string.digits for piece in (letter, f"##{letter}")]
    pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *sorted(words)])
    tokenizer = hf.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    tokenizer.save_pretrained(path)
    return tokenizer


def cross_encoder(path, family="bert"):
    """`bleurt` has the architecture of BLEURT-20, with its one output."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family in ("roberta", "longformer"):
        bpe = _bpe(["<s>", "<pad>", "</s>"])
        bpe.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=bpe, pad_token="<pad>", cls_token="<s>", sep_token="</s>"
        )
        tokenizer.save_pretrained(path)
    else:
        tokenizer = _wordpiece(path)
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 66, "initializer_range": 0.15}
    torch.manual_seed(0)
    {
        "bert": lambda: hf.BertModel(hf.BertConfig(**sizes)),
        "distilbert": lambda: hf.DistilBertModel(hf.DistilBertConfig(hidden_dim=32, **sizes)),
        "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(type_vocab_size=1, **sizes), add_pooling_layer=False),
        "longformer": lambda: hf.LongformerModel(hf.LongformerConfig(attention_window=4, type_vocab_size=1, **sizes)),
        "bleurt": lambda: hf.RemBertForSequenceClassification(
            hf.RemBertConfig(input_embedding_size=16, num_labels=1, **sizes)
        ),
    }[family]().save_pretrained(path)
    return path


def t5(path):
    bpe = _bpe(["<pad>", "</s>"])
    hf.PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="<pad>", eos_token="</s>").save_pretrained(path)
    torch.manual_seed(0)
    config = hf.T5Config(
        vocab_size=400, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    hf.T5ForConditionalGeneration(config).save_pretrained(path)
    return path
