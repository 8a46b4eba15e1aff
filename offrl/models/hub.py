"""The names and small files of a hub's models, their own code, and the hub's errors."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from offrl.core.errors import UserError

REMOTE_CODE = "OFFRL_REMOTE_CODE"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"


def trusts_remote_code() -> bool:
    """Whether a model may run the code in its own repository. `compute.remote_code` sets the variable for a job."""
    return os.environ.get(REMOTE_CODE) == "1"


def name_and_revision(source: str | Path) -> tuple[str, str | None]:
    """Splits NAME@REVISION. A folder may have an @ in its name."""
    pinned = re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?)@(.+)", str(source))
    return (pinned[1], pinned[2]) if pinned and not Path(source).exists() else (str(source), None)


def reason_of(error: Exception) -> str:
    """The hub gives a status first, and only then says that a model is gated."""
    return " ".join(str(error).split())[:500]


def _cached(name: str | Path, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, revision = name_and_revision(name)
    try:
        found = try_to_load_from_cache(repository, file, revision=revision)
    except ValueError:  # no repository can have that name
        return None
    return Path(found) if isinstance(found, str) else None


def cached_commit(name: str) -> str | None:
    """The commit that a hub's name stands for in this machine's cache. It needs no network."""
    file = _cached(name, CONFIG) or _cached(name, ADAPTER_CONFIG)
    return file.parent.name if file else None


def model_file(source: str | Path, file: str) -> Path | None:
    """One file of a model on this machine or on the hub. None if it has none, or cannot be reached."""
    from huggingface_hub import hf_hub_download

    if Path(source).is_dir():
        return Path(source, file) if Path(source, file).is_file() else None
    repository, revision = name_and_revision(source)
    try:
        return _cached(source, file) or Path(hf_hub_download(repository, file, revision=revision))
    except Exception:  # of many kinds. Loading the model then gives the reason
        return None


def _settings(content: bytes, place: str) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (TypeError, ValueError) as error:
        raise UserError(f"{place} is not a JSON object.") from error


def holds_an_adapter(files: Collection[str]) -> bool:
    """Whether a folder's only weights are an adapter's. Some trainers put the base model's config beside them."""
    return ADAPTER_CONFIG in files and not any(re.match(r"(pytorch_)?model.*\.(safetensors|bin)$", f) for f in files)


def base_named_in(adapter_config: bytes, source: str | Path) -> str:
    settings = _settings(adapter_config, f"{source}/{ADAPTER_CONFIG}")
    base = settings.get("base_model_name_or_path")
    if not base or Path(base).resolve() == Path(source).resolve():
        raise UserError(
            f"{source} is an adapter that names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG}. "
            "If a run made it, give the folder above, which holds it merged."
        )
    return f"{base}@{settings['revision']}" if settings.get("revision") and not Path(base).exists() else str(base)


def adapter_base(source: str | Path) -> str | None:
    """The model that an adapter changes. None if `source` is no adapter."""
    if Path(source).is_dir():
        is_adapter = holds_an_adapter([file.name for file in Path(source).iterdir()])
    else:
        is_adapter = not model_file(source, CONFIG)
    file = model_file(source, ADAPTER_CONFIG) if is_adapter else None
    return base_named_in(file.read_bytes(), source) if file else None


def refuse_if_quantised(config: bytes, source: str | Path) -> None:
    settings = _settings(config, f"{source}/{CONFIG}")
    for part in (settings, settings.get("text_config") or {}):
        if part.get("quantization_config") or part.get("quantization"):
            raise UserError(f"{source} is quantised, and offrl needs whole weights. Give the model it was made from.")


def require_unquantised(source: str | Path) -> None:
    if file := model_file(source, CONFIG):
        refuse_if_quantised(file.read_bytes(), source)
