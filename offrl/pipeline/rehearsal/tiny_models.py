"""A tiny random model with a real one's architecture, tokenizer and chat template."""

import shutil
from pathlib import Path
from typing import Any

import torch

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.models.hub import trusts_remote_code
from offrl.models.loading import load_config, load_tokenizer
from offrl.models.metadata import METADATA
from offrl.models.sources import folder_of, require_model

LAYERS = 2
_WIDTHS = (
    "hidden_size d_model word_embed_proj_dim embedding_size input_embedding_size output_embedding_size "
    "intermediate_size n_inner ffn_dim d_ff hidden_dim moe_intermediate_size shared_expert_intermediate_size"
)
_SIZES = {
    **dict.fromkeys(_WIDTHS.split(), 64),
    **dict.fromkeys(["head_dim", "d_kv"], 32),  # the smallest that vLLM's kernels take
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers"], LAYERS),
}
"""The most that each of these config keys may be."""
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


def without_weights(name: str, key: str, scratch: Path) -> str:
    """What transformers can load a config and a tokenizer from. A stored model's weights are not fetched."""
    require_model(name, key)
    folder = folder_of(name)
    if folder is None:
        return name
    small = [file for file in folder.sizes() if "/" not in file and not file.endswith(_WEIGHT_SUFFIXES)]
    folder.copy_to(Folder.at(scratch / key), small)
    return str(scratch / key)


def _shrink(config: Any) -> None:
    for key, most in _SIZES.items():
        value = getattr(config, key, None)
        if isinstance(value, int) and value > most:
            setattr(config, key, most)
    if kinds := getattr(config, "layer_types", None):  # one of each kind, where there is room
        config.layer_types = [*dict.fromkeys(kinds), *kinds][: config.num_hidden_layers]
    for name in config.sub_configs:
        if inner := getattr(config, name, None):
            _shrink(inner)


def write_tiny(source: str, loader: Any, target: Path) -> str:
    config = load_config(source)
    _shrink(config)
    torch.manual_seed(0)
    try:
        model = loader.from_config(config, dtype=torch.float32, trust_remote_code=trusts_remote_code())
    except ValueError as error:
        raise UserError(f"Cannot build a tiny {config.model_type} model: {str(error).splitlines()[0]}") from error
    model.save_pretrained(target)
    load_tokenizer(source).save_pretrained(target)
    if Path(source, METADATA).is_file():
        shutil.copy(Path(source, METADATA), target)
    return str(target)
