"""The user's own modules that a module imports, directly or through others."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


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
    """Also those within functions. `from a import b` gives a, and a.b in case that is a module."""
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
