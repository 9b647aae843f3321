"""Which variables a guard may read early, before the operations that come first in the source.

Reading one that has no value would raise its NameError ahead of those operations' own errors.
"""

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from gpudebug.capture.calls.syntax import bound_names


class Scopes:
    """Follows the tapper through the tree. When in doubt, it says that a name is not safe."""

    def __init__(self) -> None:
        self.in_class_body = False
        self._maybe_local: frozenset[str] = frozenset()
        self._maybe_deleted: frozenset[str] = frozenset()
        self._bound: frozenset[str] = frozenset()

    def is_global(self, name: str) -> bool:
        is_mangled = name.startswith("__")
        return not (is_mangled or name in self._maybe_local)

    def has_value(self, name: str) -> bool:
        return name in self._bound and name not in self._maybe_deleted

    def bind(self, *targets: ast.expr | None) -> None:
        if not self.in_class_body:  # whose variables its methods cannot see
            self._bound |= {name.id for target in targets for name in bound_names(target)}

    @contextmanager
    def block(self) -> Iterator[None]:
        """What is bound in a block may not be after it."""
        outer = vars(self).copy()
        try:
            yield
        finally:
            vars(self).update(outer)

    @contextmanager
    def inside(self, scope: ast.AST) -> Iterator[None]:
        """Enters a function, a class or a comprehension."""
        with self.block():
            self.in_class_body = isinstance(scope, ast.ClassDef)
            local, deleted = _names_in(scope)
            self._maybe_local |= local
            self._maybe_deleted |= deleted
            self._bound -= local
            if arguments := getattr(scope, "args", None):
                given = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
                self._bound |= {argument.arg for argument in given}
            yield


def _names_in(scope: ast.AST) -> tuple[set[str], set[str]]:
    """The names that are bound, and those that are deleted, here or in an inner scope."""
    local, deleted = set(), set()
    for node in ast.walk(scope):
        match node:
            case ast.Name(name, ast.Del()) | ast.ExceptHandler(name=str(name)):
                deleted.add(name)
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.MatchMapping(rest=str(name)):
                local.add(name)
            case ast.alias(name, other):
                local.add(other or name.partition(".")[0])
            case _ if node is not scope and isinstance(getattr(node, "name", None), str):
                local.add(node.name)  # type: ignore[attr-defined]
    return local | deleted, deleted
