"""Loading a checkpoint whole. Left alone, transformers makes up any weight or tokenizer that is missing."""

import pickle
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from offrl.core.errors import UserError
from offrl.models.hub import (
    REMOTE_CODE,
    adapter_base,
    model_file,
    name_and_revision,
    reason_of,
    require_unquantised,
    trusts_remote_code,
)
from offrl.models.tokens.exported_template import own_template

POOLER = "pooler."
_UNREADABLE = (OSError, ValueError, ImportError, EOFError, SafetensorError, pickle.UnpicklingError)
_CHANGES_A_WEIGHT = re.compile(r"\.(lora_\w+|weight_scale\w*|absmax|SCB)(\.|$)")
"""An adapter's matrices and a quantiser's scales. Without them, the weights that did load are the wrong ones."""
_FEWEST_TOKENS = 8
"""A tokenizer that transformers makes up has next to none beside its special ones."""


def _from_pretrained(loader: Any, source: str | Path, what: str, **options: Any) -> Any:
    """Whether to run a repository's own code is always said, or transformers would stop to ask."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, revision = name_and_revision(source)
    try:
        return loader.from_pretrained(name, revision=revision, trust_remote_code=trusts_remote_code(), **options)
    except _UNREADABLE as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The model {source} needs code from its own repository. If you trust it, set compute.remote_code=true "
                f"in a job, or {REMOTE_CODE}=1 in the environment of any other command."
            ) from error
        raise UserError(f"Cannot load the {what} {source}: {reason_of(error)}") from error


def load_config(source: str | Path, loader: Any = transformers.AutoConfig) -> Any:
    """A model's config. An adapter's is that of its base model."""
    return _from_pretrained(loader, adapter_base(source) or source, "model")


def load_tokenizer(source: str | Path, loader: Any = transformers.AutoTokenizer, **options: Any) -> Any:
    """A model's tokenizer. An adapter that has none takes its base model's."""
    base = adapter_base(source)
    if base and not model_file(source, "tokenizer_config.json"):
        source = base
    tokenizer = _from_pretrained(loader, source, "tokenizer of", **options)
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < _FEWEST_TOKENS:
        raise UserError(f"{source} has no tokenizer. Save the model's own there, with tokenizer.save_pretrained.")
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = own_template(tokenizer.chat_template)
    return tokenizer


def load_model(loader: Any, source: str | Path, optional: tuple[str, ...] = (), **options: Any) -> Any:
    """A model whose every weight is the checkpoint's, but those whose names start with one of `optional`.

    An adapter comes merged into its base model.
    """
    if base := adapter_base(source):
        merged = _merged(load_model(loader, base, optional, **options | {"dtype": torch.float32}), source)
        return merged.to(torch.bfloat16) if options.get("dtype") == torch.bfloat16 else merged
    require_unquantised(source)
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # to name them below
    model, loading = _from_pretrained(loader, source, "model", **options)
    if getattr(model, "peft_config", None):  # `loading` then describes the adapter alone
        raise UserError(f"{source} holds both a model and an adapter, which it may already include. Keep only one.")
    _require_every_weight(source, loading, optional)
    return model


def _require_every_weight(source: str | Path, loading: dict[str, Any], optional: tuple[str, ...]) -> None:
    missing = sorted(name for name in loading["missing_keys"] if not name.startswith(optional))
    unused = sorted(loading["unexpected_keys"])
    if missing:
        instead = f", and holds {len(unused)} under other names, such as {unused[0]}" if unused else ""
        raise UserError(
            f"{source} lacks {len(missing)} weight(s) that the model needs, such as {missing[0]}{instead}. "
            "Save the plain model, merged and uncompiled, with save_pretrained."
        )
    if loading["mismatched_keys"]:
        name, stored, wanted = min(loading["mismatched_keys"])
        raise UserError(f"{source} stores {name} as {list(stored)}, and its config.json says {list(wanted)}.")
    if ignored := next(filter(_CHANGES_A_WEIGHT.search, unused), None):
        raise UserError(f"{source} holds {ignored}, which would be ignored. Save the model merged and unquantised.")


def _merged(base: Any, adapter: str | Path) -> Any:
    if not find_spec("peft"):
        raise UserError(f"{adapter} is an adapter, which needs peft. Run: pip install 'offrl[train]'")
    from peft import PeftModel

    name, revision = name_and_revision(adapter)
    try:
        adapted = PeftModel.from_pretrained(
            base, name, revision=revision, torch_device="cpu", strict_adapter_check="error"
        )
        merged = adapted.merge_and_unload()
    except (*_UNREADABLE, RuntimeError, AttributeError, KeyError) as error:
        raise UserError(f"Cannot merge the adapter {adapter} into its base model: {reason_of(error)}") from error
    return merged.requires_grad_(True).eval()
