"""A causal language model with its tokenizer: loading, adding markers, and export."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from offrl.errors import UserError
from offrl.models.attention import IMPLEMENTATION
from offrl.models.hardware import Hardware, fuse_activations
from offrl.models.lora import Adapter
from offrl.models.network import flat_forward, tree_forward
from offrl.tokens.chat import renderer_for
from offrl.tokens.prompt_format import PromptFormat, Renderer
from offrl.tokens.tree import grow

log = logging.getLogger(__name__)


def pretrained(loader: Any, source: str | Path, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return loader.from_pretrained(source, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the model {source}: {str(error).splitlines()[0]}") from error


def positions_of(config: Any) -> int:
    return int(getattr(config, "max_position_embeddings", None) or 2048)


def encoder_positions(encoder: Any) -> int:
    """RoBERTa counts positions from just past its padding id."""
    return positions_of(encoder.config) - getattr(getattr(encoder, "embeddings", None), "padding_idx", -1) - 1


@torch.no_grad()
def _runs_on_trees(lm: Any) -> bool:
    """Compare a tiny tree with its flat rows, and leave the model on whichever attention is right."""
    tree = grow([(1, 2, 3, 4), (1, 2, 5, 6, 7), (1, 8)])
    nodes = torch.arange(len(tree))
    stock = lm.config._attn_implementation
    expected = flat_forward(lm, tree, nodes)[1]
    try:
        lm.set_attn_implementation(IMPLEMENTATION)
        found = lm.get_output_embeddings()(tree_forward(lm, tree, nodes))
        if (found - expected).abs().max() <= 1e-4 * expected.abs().max():
            return True
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        log.debug("The tree pass failed: %s", error)
    lm.set_attn_implementation(stock)
    return False


def _add_markers(lm: Any, tokenizer: Any, prompt_format: PromptFormat) -> None:
    known = min(len(tokenizer), lm.get_input_embeddings().num_embeddings)
    tokenizer.add_tokens(prompt_format.markers, special_tokens=True)
    if len(tokenizer) == known:
        return
    if len(tokenizer) > lm.get_input_embeddings().num_embeddings:
        lm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    generator = torch.Generator().manual_seed(known)
    for layer in dict.fromkeys([lm.get_input_embeddings(), lm.get_output_embeddings()]):
        # Near the mean, so no logit jumps; and distinct, so the model can tell the markers apart from the start.
        old = layer.weight.data[:known]
        noise = torch.randn(len(tokenizer) - known, old.shape[1], generator=generator)
        layer.weight.data[known : len(tokenizer)] = old.mean(0) + 0.5 * old.std(0) * noise


def _placed(lm: Any, hardware: Hardware) -> None:
    for parameter in lm.parameters():  # buffers, such as rotary frequencies, stay in fp32
        parameter.data = parameter.data.to(hardware.dtype)
    lm.to(hardware.device)


def _sliding_window(config: Any) -> int | None:
    kinds = getattr(config, "layer_types", None)
    if kinds and set(kinds) == {"full_attention"}:
        return None
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)


def load_causal(source: str | Path, hardware: Hardware) -> tuple[Any, bool]:
    """A stock model, and whether it needs flat rows."""
    lm = pretrained(AutoModelForCausalLM, source, dtype=torch.float32)
    fuse_activations(lm)
    flat = _sliding_window(lm.config) is not None or not _runs_on_trees(lm)
    _placed(lm, hardware)
    return lm, flat


@dataclass(frozen=True)
class LanguageModel:
    """A causal model with its tokenizer and prompt format."""

    lm: Any
    tokenizer: Any
    renderer: Renderer
    flat: bool
    adapter: Adapter | None = None

    @classmethod
    def load(cls, source: str | Path, prompt_format: PromptFormat, hardware: Hardware) -> "LanguageModel":
        """The model comes in eval mode, with any of the markup's markers that it lacked."""
        tokenizer = pretrained(AutoTokenizer, source)
        if prompt_format.template and not tokenizer.chat_template:
            raise UserError(f"context.template: {source} has no chat template.")
        prompt_format = replace(
            prompt_format, template=bool(tokenizer.chat_template) and prompt_format.template is not False
        )
        lm = pretrained(AutoModelForCausalLM, source, dtype=torch.float32)
        _add_markers(lm, tokenizer, prompt_format)
        fuse_activations(lm)
        positions = positions_of(lm.config)
        sliding = _sliding_window(lm.config)
        # A window that no row outgrows changes nothing.
        short = sliding is not None and sliding < min(positions, prompt_format.window + prompt_format.max_new_tokens)
        flat = short or not _runs_on_trees(lm)
        if flat:
            log.warning("%s gives other results on a token tree, so it runs on flat rows, which is slower", source)
        elif sliding:
            positions = min(positions, sliding)
        _placed(lm, hardware)
        return cls(lm, tokenizer, renderer_for(tokenizer, prompt_format, positions), flat)

    def adapted(self, rank: int, alpha: int) -> "LanguageModel":
        markers = self.tokenizer.convert_tokens_to_ids(self.renderer.prompt_format.markers)
        return replace(self, adapter=Adapter(self.lm, rank, alpha, markers))

    @property
    def hidden_size(self) -> int:
        return int(self.lm.config.hidden_size)

    @property
    def vocabulary(self) -> int:
        return int(self.lm.config.vocab_size)

    def save(self, path: Path, weights: dict[str, Tensor] | None = None) -> None:
        """A folder for stock transformers and vLLM, whose defaults stop at the end marker."""
        end = self.renderer.end
        self.lm.generation_config = GenerationConfig(
            eos_token_id=end,
            pad_token_id=end,
            max_new_tokens=self.renderer.prompt_format.max_new_tokens,
            suppress_tokens=self.renderer.banned(self.vocabulary),
        )
        if self.adapter and weights:
            self.adapter.save(path, weights)
            weights = self.adapter.merged(weights)
        self.lm.save_pretrained(path, state_dict=weights)
        self.tokenizer.save_pretrained(path)

    def train_only_top(self, count: int) -> None:
        """Freeze all but the last `count` layers and what follows them. The backward pass then stops there."""
        trunk = self.lm.base_model
        depth = self.lm.config.num_hidden_layers
        children = list(trunk.children())
        place = next(i for i, c in enumerate(children) if isinstance(c, torch.nn.ModuleList) and len(c) == depth)
        self.lm.requires_grad_(False)
        for module in [*children[place][-count:], *children[place + 1 :]]:
            module.requires_grad_(True)
