"""Checking that a model can be found, without loading it."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from offrl.errors import UserError


def require_model(name: str, key: str) -> None:
    """`key` is the setting that named it."""
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise UserError(f"{key}: {name} is not a model folder: it has no config.json.")
        return
    try:
        if not isinstance(try_to_load_from_cache(name, "config.json"), str):
            hf_hub_download(name, "config.json")
    except Exception as error:  # the hub's client raises its own kinds, its HTTP library's, and OSError
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{key}: {name} is neither a folder nor a model that can be downloaded ({reason})") from error
