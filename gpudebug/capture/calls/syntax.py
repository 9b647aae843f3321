"""Questions about syntax trees, and the nodes that call taps."""

import ast
import builtins
from typing import NamedTuple

from gpudebug.capture.calls import _taps
from gpudebug.capture.calls.lines import NOWHERE, after, at, before, is_one_line

# Taps are builtins whose names are not identifiers, so they cannot clash with the user's names.
# They are never removed, because a suspended generator may outlive the recording.
PREFIX = "@gpudebug."
_TAPS: dict[str, object] = dict(_taps.TAPS)
for _name in ("settling", "leaving"):  # these two are the exits of context managers
    _TAPS[_name] = type(_name, (), {"__enter__": tuple, "__exit__": _TAPS[_name]})()
TAP_NAMES = [PREFIX + name for name in _TAPS]
vars(builtins).update(zip(TAP_NAMES, _TAPS.values(), strict=True))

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


Span = tuple[int, int, int, int]  # the line and column of the start, and of the end


class SiteInfo(NamedTuple):
    """A site: one place in the user's code that has a tap."""

    lineno: int
    first_line: int
    last_line: int
    name: str = ""  # the operator, or the variable that is bound
    scope: str = ""  # for a variable: "global" or "local"
    operands: tuple[str, ...] = ()  # what each operand is called in the source, or ""
    span: Span = (0, 0, 0, 0)  # of the operation
    is_subscript: bool = False


def tap(place: ast.AST, name: str, *arguments: ast.expr | int) -> ast.Call:
    start = end = place
    if not is_one_line(place):
        given = [argument for argument in arguments if not isinstance(argument, int)]
        start = before(given[0]) if given else NOWHERE
        end = after(given[0]) if len(given) == 1 else NOWHERE
    values = [at(start, ast.Constant(a)) if isinstance(a, int) else a for a in arguments]
    return at(end, ast.Call(tap_itself(start, name), values, []))


def tap_itself(place: ast.AST, name: str) -> ast.Name:
    return reading(place, PREFIX + name)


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


def names_read_first(operands: list[ast.expr]) -> set[str]:
    """The variables that Python reads before it runs the first operator in these operands."""
    names, todo = set(), operands[::-1]
    while todo:
        match todo.pop():
            case ast.Name(name):
                names.add(name)
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
                todo = [right, left]  # its operator comes next, so the rest is too late
            case ast.UnaryOp(_, operand):
                todo = [operand]
    return names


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
