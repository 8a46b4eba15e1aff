"""A causal language model with its tokenizer: loading, adding markers, and export."""

import logging
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from offrl.core.errors import UserError
from offrl.data.dialogue import USER, Message
from offrl.models.attention import follow_layouts
from offrl.models.decoding.flat_rows import cache_suits
from offrl.models.hardware import CPU, Hardware
from offrl.models.linear_attention import adapt_linear_attention
from offrl.models.loading import load_config, load_model, load_tokenizer
from offrl.models.lora import Adapter, per_layer_embeddings
from offrl.models.mapped import Streamed, as_stored
from offrl.models.network import ForwardRequest, Network, flat_forward, stock_logits, tree_forward
from offrl.models.packed_weights import fuse_activations
from offrl.models.text_encoder import first_position
from offrl.models.tokens.chat import renderer_for, template_to_save
from offrl.models.tokens.prompt_format import PromptFormat, Renderer
from offrl.models.tokens.tree import Sample, grow
from offrl.models.tree_layout import layout_of

log = logging.getLogger(__name__)
_FAREWELLS = ("You're welcome.", "Goodbye!", "Glad to help. Is there anything else?")
_LEAST_CHANCE_OF_ENDING = 0.01
"""After any of those. A model that was trained with its template is far above it."""


def positions_of(config: Any) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 2048)


def encoder_positions(encoder: Any) -> int:
    return positions_of(encoder.config) - first_position(encoder)


@torch.no_grad()
def _runs_on_trees(lm: Any, longest: int) -> bool:
    """Compare a tiny tree with its flat rows, and leave the model on whichever attention is right.

    The tree is too small to show a window. So one that a row of `longest` outgrows must be stated by a layer.
    """
    tree = grow([(1, 2, 3, 4), (1, 2, 5, 6, 7), (1, 8)])
    nodes = torch.arange(len(tree))
    if getattr(lm.config.get_text_config(), "attn_logit_softcapping", None):
        lm.set_attn_implementation("eager")  # the default kernel leaves the cap out
    stock = lm.config._attn_implementation
    expected = flat_forward(lm, tree, nodes)[1]
    try:
        follow_layouts(lm)
        found = stock_logits(lm, tree_forward(lm, tree, nodes))
        window = _sliding_window(lm.config)
        knows_window = not window or window >= longest or window in layout_of(tree, nodes.device).windows
        if knows_window and (found - expected).abs().max() <= 1e-4 * expected.abs().max():
            return True
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        log.debug("The tree pass failed: %s", error)
    lm.set_attn_implementation(stock)
    return False


def _no_warning(*_: Any) -> None:
    pass


def _load_text_model(source: str | Path, mapped: bool = False) -> Any:
    """A model that also sees images keeps those weights, frozen, so that its folder stays one that others can load."""
    options = as_stored(load_config(source), Path(source)) if mapped else {"dtype": torch.float32}
    lm = load_model(AutoModelForCausalLM, source, **options)
    if lm.config.get_text_config() is not lm.config:
        lm.requires_grad_(False)
        lm.get_decoder().requires_grad_(True)
        lm.get_output_embeddings().requires_grad_(True)
    lm.base_model.warn_if_padding_and_no_attention_mask = _no_warning  # GPT-2's check waits for the device
    fuse_activations(lm)
    adapt_linear_attention(lm)
    return lm


def _add_markers(lm: Any, tokenizer: Any, prompt_format: PromptFormat) -> None:
    known = min(len(tokenizer), lm.get_input_embeddings().num_embeddings)
    tokenizer.add_tokens(prompt_format.markers, special_tokens=True)
    if len(tokenizer) == known:
        return
    if len(tokenizer) > lm.get_input_embeddings().num_embeddings:
        lm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    generator = torch.Generator().manual_seed(known)
    layer: Any
    for layer in dict.fromkeys([lm.get_input_embeddings(), lm.get_output_embeddings(), *per_layer_embeddings(lm)]):
        # Near the mean, so no logit jumps; and distinct, so the model can tell the markers apart from the start.
        old = layer.weight.data[:known].float()
        noise = torch.randn(len(tokenizer) - known, old.shape[1], generator=generator)
        layer.weight.data[known : len(tokenizer)] = old.mean(0) + 0.5 * old.std(0) * noise


def place(lm: Any, hardware: Hardware) -> None:
    for parameter in lm.parameters():  # buffers, such as rotary frequencies, stay in fp32
        parameter.data = parameter.data.to(hardware.device, hardware.dtype)
    lm.to(hardware.device)


def _sliding_window(config: Any) -> int | None:
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    if kinds and set(kinds) == {"full_attention"}:
        return None
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)


def load_causal(source: str | Path, hardware: Hardware) -> tuple[Any, bool]:
    """A stock model, and whether it needs flat rows."""
    lm = _load_text_model(source)
    flat = not _runs_on_trees(lm, positions_of(lm.config))
    place(lm, hardware)
    return lm, flat


def require_loadable(source: str | Path) -> None:
    """Refuses a checkpoint that lacks a weight, before another library loads it. The weights stay in their files."""
    _load_text_model(source, mapped=True)


@torch.no_grad()
def stock_logprobs(source: str | Path, sample: Sample) -> list[float]:
    """A reply's log-probabilities, on the CPU and without holding the model in memory."""
    lm = _load_text_model(source, mapped=True)
    lm.set_attn_implementation("eager")
    with Streamed(lm, CPU):
        logits = lm(torch.tensor([sample.inputs])).logits[0, -len(sample.reply) :]
    return list(logits.log_softmax(1)[range(len(sample.reply)), sample.reply].tolist())


@dataclass(frozen=True)
class LanguageModel:
    """A causal model with its tokenizer and prompt format."""

    lm: Any
    tokenizer: Any
    renderer: Renderer
    flat: bool
    hidden_size: int
    """Of the states that the output layer reads, which in OPT-350m are narrower than the layers'."""
    adapter: Adapter | None = None

    @classmethod
    def load(cls, source: str | Path, prompt_format: PromptFormat, hardware: Hardware | None) -> "LanguageModel":
        """The model comes in eval mode, with any of the prompt format's markers that it lacked.

        Without `hardware`, its weights stay mapped from their files.
        """
        tokenizer = load_tokenizer(source)
        if prompt_format.template and not tokenizer.chat_template:
            raise UserError(f"context.template: {source} has no chat template.")
        prompt_format = replace(
            prompt_format, template=bool(tokenizer.chat_template) and prompt_format.template is not False
        )
        lm = _load_text_model(source, mapped=hardware is None)
        _add_markers(lm, tokenizer, prompt_format)
        positions = positions_of(lm.config)
        longest = min(positions, prompt_format.window + prompt_format.max_new_tokens)
        with nullcontext() if hardware else Streamed(lm, CPU):
            flat = not _runs_on_trees(lm, longest)
        window = _sliding_window(lm.config)
        if flat:
            log.warning("%s gives other results on a token tree, so it runs on flat rows, which is slower", source)
        elif window and window >= longest:  # which the tree may not know of, so a long reply must not outgrow it
            positions = min(positions, window)
        hidden_size = lm.get_output_embeddings().weight.shape[1]
        if hardware:
            lm.cache_is_exact = flat and cache_suits(lm)  # still in fp32, where the comparison is sharp
            place(lm, hardware)
        return cls(lm, tokenizer, renderer_for(tokenizer, prompt_format, positions), flat, hidden_size)

    def adapted(self, rank: int, alpha: int) -> "LanguageModel":
        """With LoRA. The embeddings of our markers are trained too, and those of a template that it never learnt."""
        markers = self.tokenizer.convert_tokens_to_ids(self.renderer.prompt_format.markers)
        return replace(self, adapter=Adapter(self.lm, rank, alpha, [*markers, *self._unlearnt_tokens()]))

    @torch.no_grad()
    def _unlearnt_tokens(self) -> list[int]:
        """Its template's special tokens, if it does not end a reply. Many a base model ships such a template."""
        renderer = self.renderer
        if not renderer.prompt_format.template:
            return []
        prompt = renderer.contexts([Message(USER, "Thanks, that is all.")])[-1]
        rows = [Sample(prompt, renderer.reply(text)[len(prompt) - renderer.positions :]) for text in _FAREWELLS]
        passes = Network(self.lm, self.flat).over([rows], ForwardRequest())
        ends = torch.cat([outputs["logprobs"][pack.last] for pack, outputs in passes])
        if ends.max().exp() >= _LEAST_CHANCE_OF_ENDING:
            return []
        return sorted({renderer.end, *set(prompt).intersection(renderer.banned(self.vocabulary))})

    def warn_unless_it_ends(self) -> None:
        """For a model whose embeddings will not be trained."""
        if self._unlearnt_tokens():
            log.warning(
                "The model hardly ever writes %s, which ends a reply in its chat template, so its replies may run on. "
                "Train `base` whole or with `lora`, or give an instruction-tuned model",
                self.tokenizer.convert_ids_to_tokens(self.renderer.end),
            )

    @property
    def vocabulary(self) -> int:
        return int(self.lm.config.get_text_config().vocab_size)

    def _set_generation_defaults(self) -> None:
        end = self.renderer.end
        self.lm.generation_config = GenerationConfig(
            eos_token_id=end,
            pad_token_id=end,
            max_new_tokens=self.renderer.prompt_format.max_new_tokens,
            suppress_tokens=self.renderer.banned(self.vocabulary),
        )

    def check_export(self) -> None:
        """Tries all of `save` but the writing of weights, whose shapes stand in for them."""
        try:
            self._set_generation_defaults()
            with tempfile.TemporaryDirectory(prefix="offrl-") as scratch:
                for part in (self.lm.config, self.lm.generation_config, self.tokenizer):
                    part.save_pretrained(scratch)
                if self.adapter:
                    self.adapter.merged({name: value.to("meta") for name, value in self.lm.state_dict().items()})
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"This model could be trained, but not then saved ({error!r:.300}).") from error

    def save(self, path: Path, weights: dict[str, Tensor] | None = None) -> None:
        """A folder for stock transformers and vLLM, whose defaults stop at the end marker."""
        self._set_generation_defaults()
        if self.adapter and weights:
            self.adapter.save(path, weights)
            weights = self.adapter.merged(weights)
        self.lm.save_pretrained(path, state_dict=weights)
        own = self.tokenizer.chat_template
        self.tokenizer.chat_template = template_to_save(self.renderer, own)
        try:
            self.tokenizer.save_pretrained(path)
        finally:
            self.tokenizer.chat_template = own

    def train_only_top(self, count: int) -> None:
        """Freeze all but the last `count` layers and what follows them. The backward pass then stops there."""
        trunk = self.lm.get_decoder()
        depth = self.lm.config.get_text_config().num_hidden_layers
        children = list(trunk.children())
        place = next(i for i, c in enumerate(children) if isinstance(c, torch.nn.ModuleList) and len(c) == depth)
        self.lm.requires_grad_(False)
        for module in [*children[place][-count:], *children[place + 1 :]]:
            module.requires_grad_(True)
