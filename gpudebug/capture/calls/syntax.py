"""Questions about syntax trees, and the nodes that call taps."""

import ast
import builtins
from typing import NamedTuple, TypeVar

from gpudebug.capture.calls import _taps

N = TypeVar("N", bound=ast.AST)

# Taps are builtins whose names are not identifiers, so they cannot clash with the user's names.
# They are never removed, because a suspended generator may outlive the recording.
PREFIX = "@gpudebug."
_TAPS: dict[str, object] = dict(_taps.TAPS)
for _name in ("settling", "leaving"):  # these two are the exits of context managers
    _TAPS[_name] = type(_name, (), {"__enter__": _TAPS["plain"], "__exit__": _TAPS[_name]})()
vars(builtins).update({PREFIX + name: function for name, function in _TAPS.items()})

# Each operator's name in the `operator` module.
OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitXor: "xor"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
}

# Expressions whose value is never an array.
DISPLAYS = (
    *(ast.Constant, ast.JoinedStr, ast.Lambda, ast.Tuple, ast.List, ast.Set, ast.Dict),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


class SiteInfo(NamedTuple):
    """A site: one place in the user's code that has a tap."""

    lineno: int
    first_line: int
    last_line: int
    name: str = ""  # the operator, or the variable that is bound
    scope: str = ""  # for a variable: "global" or "local"
    operands: tuple[str, ...] = ()  # what each operand is called in the source, or ""


def at(place: ast.AST, node: N) -> N:
    return ast.copy_location(node, place)


def tap(place: ast.AST, name: str, *arguments: ast.expr | int) -> ast.Call:
    values = [at(place, ast.Constant(a)) if isinstance(a, int) else a for a in arguments]
    return at(place, ast.Call(at(place, ast.Name(PREFIX + name, ast.Load())), values, []))


def reading(place: ast.AST, name: str) -> ast.Name:
    return at(place, ast.Name(name, ast.Load()))


def arithmetic_names(node: ast.expr) -> list[ast.Name] | None:
    """The variables of an expression made only of variables, constants and operators."""
    names, todo = [], [node]
    while todo:
        match todo.pop():
            case ast.Name() as name:
                names.append(name)
            case ast.BinOp(left, _, right):
                todo += [right, left]
            case ast.Compare(left, [operator], [right]) if type(operator) in OPERATORS:
                todo += [right, left]
            case ast.UnaryOp(_, operand):
                todo.append(operand)
            case ast.Constant():
                pass
            case _:
                return None
    return names


def can_be_read_twice(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or arithmetic_names(node) == []


def spoken_name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def bound_names(target: ast.expr | None) -> list[ast.Name]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for item in target.elts for name in bound_names(item)]
    return [target] if isinstance(target, ast.Name) else []


def header_lines(statement: ast.stmt) -> tuple[int, int]:
    """The lines of a statement, without the block that it may have."""
    if not hasattr(statement, "body") and not isinstance(statement, ast.Match):
        return statement.lineno, statement.end_lineno or statement.lineno
    parts = [
        getattr(child, "context_expr", child)
        for child in ast.iter_child_nodes(statement)
        if isinstance(child, ast.expr | ast.withitem)
    ]
    return statement.lineno, max([statement.lineno, *(p.end_lineno or 0 for p in parts)])  # type: ignore[union-attr]
