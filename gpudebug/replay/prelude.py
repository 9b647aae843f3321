"""Copies the helpers that a replay uses out of `runtime`."""

import ast
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpudebug.store.calls import digests


@dataclass(frozen=True)
class _Definition:
    source: str
    needs: frozenset[str] = frozenset()
    is_import: bool = False


@functools.cache
def _definitions(further: str = "") -> dict[str, _Definition]:
    paths = [Path(__file__).with_name(f"{name}.py") for name in ("runtime", further) if name]
    paths.append(Path(digests.__file__))  # its functions replace their imports
    return {name: each for path in paths for name, each in _definitions_in(path).items()}


def _definitions_in(path: Path) -> dict[str, _Definition]:
    text = path.read_text(encoding="utf-8")
    lines, found = text.splitlines(), {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            (alias,) = node.names
            found[alias.asname or alias.name] = _Definition(ast.unparse(node), is_import=True)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            needs = frozenset(name.id for name in ast.walk(node) if isinstance(name, ast.Name))
            found[node.name] = _Definition("\n".join(lines[first - 1 : node.end_lineno]), needs)
    return found


def global_names() -> set[str]:
    """The names that a replay's variables must leave alone."""
    return {*_definitions(), "DATA_FILE"}


def helper_source(helpers: Iterable[str], further: str = "") -> tuple[list[str], list[str]]:
    """The import statements and the function definitions that these helpers need.

    They may also come from a `further` module of this package.
    """
    definitions, needed, waiting = _definitions(further), set(), list(helpers)
    while waiting:
        name = waiting.pop()
        if name in definitions and name not in needed:
            needed.add(name)
            waiting += definitions[name].needs
    chosen = [definition for name, definition in definitions.items() if name in needed]
    imports = [definition.source for definition in chosen if definition.is_import]
    return imports, [definition.source for definition in chosen if not definition.is_import]
