"""Where a model comes from: a hub's name, a folder, or a folder's URI."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from offrl.core.errors import UserError
from offrl.core.storage.checksums import checksums
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import fingerprint
from offrl.models.hub import name_and_revision, reason_of
from offrl.models.metadata import CHECKSUMS, METADATA, require_whole


def folder_of(name: str) -> Folder | None:
    """None for a hub's name."""
    return Folder.at(name) if "://" in name or Path(name).is_absolute() or Path(name).is_dir() else None


def anchored(name: str) -> str:
    """A folder's whole path, since workers have another working directory. Any other name stays as it is."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def local_source(name: str, stack: ExitStack) -> str:
    """What transformers can load: a hub's name, or a path that lasts as long as `stack`."""
    folder = folder_of(name)
    return str(stack.enter_context(folder.on_disk())) if folder else name


def model_identity(name: str) -> Any:
    """A folder is known by its files, and a hub's model by its name and any revision."""
    folder = folder_of(name)
    if not folder:
        return name
    return checksums(
        folder, (file for file in folder.sizes() if "/" not in file and file not in ("README.md", CHECKSUMS))
    )


def model_fingerprint(model: Folder) -> str:
    """Of all that decides what a model folder suggests."""
    files = model.read_json(CHECKSUMS) if model.has(CHECKSUMS) else model_identity(model.uri)
    return fingerprint(files, model.read_json(METADATA))


def require_model(name: str, key: str) -> None:
    """`key` is the setting that named it."""
    if folder := folder_of(name):
        if not folder.is_folder() or not folder.has("config.json"):
            raise UserError(f"{key}: {name} is not a model folder: it has no config.json.")
        return require_whole(folder)
    try:
        repository, revision = name_and_revision(name)
        if not isinstance(try_to_load_from_cache(repository, "config.json", revision=revision), str):
            hf_hub_download(repository, "config.json", revision=revision)
    except Exception as error:  # the hub's client raises its own kinds, its HTTP library's, and OSError
        reason = reason_of(error)
        raise UserError(f"{key}: {name} is neither a folder nor a model that can be downloaded ({reason})") from error
