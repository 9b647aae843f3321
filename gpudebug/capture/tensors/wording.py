"""Finds what the user wrote at a place in their source, to name calls and arrays as they do."""

import ast
import functools
import re
import warnings
from collections import defaultdict

from gpudebug.analysis.tensors.nonfinite.calls import Wording
from gpudebug.capture.calls.syntax import Span
from gpudebug.capture.sources import without_cell_magics

MAX_CHARACTERS = 70
_NONFINITE_WORD = re.compile(r"(?<![a-z])(n?inf(inity|ty|s)?|nans?)(?![a-z])", re.IGNORECASE)


class Source:
    """The expressions of one file or cell, by where they end."""

    def __init__(self, text: str) -> None:
        self._text = without_cell_magics(text)
        self._ending_at: dict[tuple[int | None, int | None], list[ast.expr | ast.AugAssign]]
        self._ending_at = defaultdict(list)
        self._parents: dict[ast.AST, ast.AST] = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self._text)
        except (SyntaxError, ValueError, RecursionError):
            return
        for node in ast.walk(tree):
            self._parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.expr | ast.AugAssign):
                self._ending_at[node.end_lineno, node.end_col_offset].append(node)

    def node_at(self, span: Span) -> ast.expr | ast.AugAssign | None:
        """Python gives a method call over several lines the start of the method's name."""
        nodes = self._ending_at.get(span[2:], [])
        exact = (node for node in nodes if (node.lineno, node.col_offset) == span[:2])
        return next(exact, None) or next((n for n in nodes if isinstance(n, ast.Call)), None)

    def wording(self, span: Span, has_receiver: bool, stores: bool = False) -> Wording:
        """With `has_receiver`, a call's first operand is what its method is called on."""
        if (node := self.node_at(span)) is None:
            return Wording()
        operands, target = operands_of(node, has_receiver), self._target(node)
        statement: ast.AST = node
        while not isinstance(statement, ast.stmt):
            statement = self._parents[statement]
        callee = self.text(node.func) if isinstance(node, ast.Call) else ""
        names = tuple(map(self.text, operands))
        if stores and isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
            value = self.text(statement.value) if statement.value else ""
            is_whole = isinstance(statement, ast.Assign) and statement.targets == [node]
            names, target = (*names, value * is_whole), self.text(node)
            return Wording(self.text(statement), names, target, _assigned(statement))
        return Wording(self.text(node), names, target, _assigned(statement), callee)

    def is_only_sliced(self, span: Span) -> bool:
        """Whether only slices of this value are used: at once, or wherever its variable is read."""
        if (node := self.node_at(span)) is None:
            return False
        name = self._target(node)
        names = (each for each in self._parents if isinstance(each, ast.Name) and each.id == name)
        loads = [each for each in names if isinstance(each.ctx, ast.Load)]
        uses: list[ast.AST] = [*loads] or [node]
        keys = [getattr(self._parents[use], "slice", None) for use in uses]
        return all(key and ast.Slice in map(type, ast.walk(key)) for key in keys)

    def always_assigned(self) -> set[str]:
        """The variables of the assignments at the top level, which no condition guards."""
        top = (node for node, parent in self._parents.items() if isinstance(parent, ast.Module))
        return {name for node in top if isinstance(node, ast.stmt) for name in _assigned(node)}

    def text(self, node: ast.AST) -> str:
        is_one_line = getattr(node, "lineno", 0) == getattr(node, "end_lineno", 1)
        if is_one_line:
            line = self._lines[node.lineno - 1].encode()  # type: ignore[attr-defined]
            text = line[node.col_offset : node.end_col_offset].decode()  # type: ignore[attr-defined]
        else:
            text = ast.unparse(node)
        return text if len(text) <= MAX_CHARACTERS else f"{text[: MAX_CHARACTERS - 1]}…"

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\n")

    def _target(self, node: ast.AST) -> str:
        if isinstance(node, ast.AugAssign):
            return self.text(node.target)
        match self._parents[node]:
            case ast.Assign([ast.Name() | ast.Attribute() as target], value) if value is node:
                return self.text(target)
            case ast.AnnAssign(target, value=value) | ast.NamedExpr(target, value) if value is node:
                return self.text(target)
        return ""


@functools.lru_cache(maxsize=64)
def parsed(text: str) -> Source:
    return Source(text)


def operands_of(node: ast.AST, has_receiver: bool) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return [left, right]
        case ast.AugAssign(left, _, right) | ast.Subscript(left, right):
            return [left, right]
        case ast.UnaryOp(_, operand) | ast.Attribute(operand):
            return [operand]
        case ast.Call(function, arguments, keywords):
            if ast.Starred in map(type, arguments) or not all(each.arg for each in keywords):
                return []
            receiver = function.value if isinstance(function, ast.Attribute) else function
            return [receiver] * has_receiver + arguments + [each.value for each in keywords]
    return []


def spells_nonfinite(text: str, first_line: int, last_line: int) -> bool:
    """Whether these lines say `nan` or `inf`, so that one is intended."""
    lines = text.split("\n", last_line)[first_line - 1 : last_line]
    return any(_NONFINITE_WORD.search(line.partition("#")[0]) for line in lines)


def _assigned(statement: ast.stmt) -> frozenset[str]:
    """`u` for `u[1:] = ...`; `self.w` and `w` for `self.w += ...`."""
    is_assignment = isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    names, todo = set(), list(targets) if is_assignment else []
    while todo:
        match todo.pop():
            case ast.Name(name):
                names.add(name)
            case ast.Attribute(owner, name) as whole:
                names |= {name, ast.unparse(whole)}
                todo.append(owner)
            case ast.Subscript(inner) | ast.Starred(inner):
                todo.append(inner)
            case ast.Tuple(items) | ast.List(items):
                todo += items
    return frozenset(names)
