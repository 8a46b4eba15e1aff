"""Users' own code: a function by its name, and the modules that it imports, directly or through others."""

import ast
import hashlib
import importlib
import pickletools
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from offrl.core.errors import UserError

_INSTALLED = {"site-packages", "dist-packages"}


def user_function(name: str, folders: Sequence[str], purpose: str) -> Callable[..., Any]:
    """`name` is module:function. `folders` are searched before the usual places."""
    module, _, attribute = name.partition(":")
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    try:
        function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UserError(f"Cannot load the {purpose} {name}: {type(error).__name__}: {error}") from error
    return function


def source_digest(name: str) -> str:
    """Hashes the module of an installed method's loss, so that an upgrade trains its models again."""
    user_function(name, (), "method")
    file = sys.modules[name.partition(":")[0]].__file__
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else ""


def _source(name: str) -> Path | None:
    """Found without importing anything. None for what is installed, built in or missing."""
    parts = name.split(".")
    if parts[0] in (*sys.stdlib_module_names, "offrl"):
        return None
    spec = PathFinder.find_spec(parts[0])
    for part in parts[1:]:
        if not spec or not spec.submodule_search_locations:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    path = Path(spec.origin) if spec and spec.origin else None
    return path if path and path.suffix == ".py" and _INSTALLED.isdisjoint(path.parts) else None


def _imported(name: str, path: Path) -> Iterator[str]:
    """The modules that a source imports, in functions too. `from a import b` gives a and a.b."""
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def own_imports(name: str, path: Path) -> dict[str, Path]:
    """The source of each, by name. `path` is that of the module `name`, which is left out."""
    found = {name: path}
    waiting = [name]
    while waiting:
        current = waiting.pop()
        for other in _imported(current, found[current]):
            source = None if other in found else _source(other)
            if source:
                found[other] = source
                waiting.append(other)
    del found[name]
    return found


def pickled_imports(pickled: bytes) -> dict[str, Path]:
    """The source of each of the user's modules that a pickle may name, and of those that they import."""
    texts = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    found: dict[str, Path] = {}
    for name in sorted(texts & sys.modules.keys() - {"__main__"}):
        source = _source(name)
        if source:
            found |= {name: source} | own_imports(name, source)
    return found
