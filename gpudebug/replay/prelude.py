"""Copies the helpers that a replay uses out of `runtime`."""

import ast
import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType

from gpudebug.replay import runtime
from gpudebug.store.calls import digests


@dataclass(frozen=True)
class _Definition:
    source: str
    needs: frozenset[str] = frozenset()
    is_import: bool = False


@functools.cache
def _definitions() -> dict[str, _Definition]:
    return _definitions_in(runtime) | _definitions_in(digests)  # which replace their imports


def _definitions_in(module: ModuleType) -> dict[str, _Definition]:
    text = inspect.getsource(module)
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


def helper_source(helpers: Iterable[str]) -> tuple[list[str], list[str]]:
    """The import statements and the function definitions that these helpers need."""
    definitions, needed, waiting = _definitions(), set(), list(helpers)
    while waiting:
        name = waiting.pop()
        if name in definitions and name not in needed:
            needed.add(name)
            waiting += definitions[name].needs
    chosen = [definition for name, definition in definitions.items() if name in needed]
    imports = [definition.source for definition in chosen if definition.is_import]
    return imports, [definition.source for definition in chosen if not definition.is_import]
