"""Where a model comes from: a hub's name, a folder, or a folder's URI."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from offrl.core.errors import UserError
from offrl.core.storage.checksums import checksums
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import fingerprint
from offrl.models.hub import (
    ADAPTER_CONFIG,
    CONFIG,
    adapter_base,
    base_named_in,
    holds_an_adapter,
    name_and_revision,
    reason_of,
    refuse_if_quantised,
)
from offrl.models.metadata import CHECKSUMS, METADATA, require_whole


def folder_of(name: str) -> Folder | None:
    """The folder that a model's name means, or None for a hub's name."""
    return Folder.at(name) if "://" in name or Path(name).is_absolute() or Path(name).is_dir() else None


def our_model(name: str) -> Folder | None:
    """The folder that a model's name means, if offrl made that model."""
    folder = folder_of(name)
    return folder if folder and folder.is_folder() and folder.has(METADATA) else None


def anchored(name: str) -> str:
    """A folder's whole path, since workers have another working directory. Any other name stays as it is."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def local_source(name: str, stack: ExitStack) -> str:
    """What transformers can load: a hub's name, or a path that lasts as long as `stack`."""
    folder = folder_of(name)
    return str(stack.enter_context(folder.on_disk())) if folder else name


def _base_of(folder: Folder) -> str | None:
    """The model that an adapter changes. None if the folder holds no adapter."""
    return base_named_in(folder.read(ADAPTER_CONFIG), folder.uri) if holds_an_adapter(folder.sizes()) else None


def model_identity(name: str) -> Any:
    """A folder is known by its files, an adapter by its base model too, and a hub's model by its name and revision."""
    folder = folder_of(name)
    if not folder:
        return name
    files = checksums(
        folder, (file for file in folder.sizes() if "/" not in file and file not in ("README.md", CHECKSUMS))
    )
    base = _base_of(folder)
    return [files, model_identity(base)] if base else files


def model_fingerprint(model: Folder) -> str:
    """A hash of all that decides what a model folder suggests."""
    files = model.read_json(CHECKSUMS) if model.has(CHECKSUMS) else model_identity(model.uri)
    return fingerprint(files, model.read_json(METADATA))


def require_model(name: str, key: str) -> None:
    """Refuses a model that is absent, damaged or quantised. `key` is the setting that named it."""
    folder = folder_of(name)
    if not folder:
        return _require_on_hub(name, key)
    if base := folder.is_folder() and _base_of(folder):
        return require_model(base, f"{key}: the base of the adapter {name}")
    if not folder.is_folder() or not folder.has(CONFIG):
        raise UserError(f"{key}: {name} is not a model folder: it has no {CONFIG}.")
    require_whole(folder)
    return refuse_if_quantised(folder.read(CONFIG), f"{key}: {name}")


def _require_on_hub(name: str, key: str) -> None:
    """Asks the hub where it can be reached, so that the cache names the commit that will be loaded."""
    repository, revision = name_and_revision(name)
    try:
        config = hf_hub_download(repository, CONFIG, revision=revision)
    except Exception as error:  # the hub's client raises its own kinds, its HTTP library's, and OSError
        if base := adapter_base(name):
            return require_model(base, f"{key}: the base of the adapter {name}")
        reason = reason_of(error)
        raise UserError(f"{key}: {name} is neither a folder nor a model that can be downloaded ({reason})") from error
    return refuse_if_quantised(Path(config).read_bytes(), f"{key}: {name}")


def run_of(model: Folder) -> Folder:
    """The run that a model is in, if it has not been copied out."""
    uri = str(Path(model.uri).resolve()) if model.is_local else model.uri
    return Folder(uri.rsplit("/", 2)[0])
