"""The statements by which the user's code keeps something from one pass to the next."""

import ast
import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from gpudebug.analysis.diagnosis import syntax
from gpudebug.analysis.memory.lines import source_texts
from gpudebug.store.trace import Trace

_COLLECTS = {"append", "appendleft", "extend", "add", "insert", "put", "setdefault"}
_CUTS_THE_GRAPH = {"item", "detach", "numpy", "tolist", "data", "float", "int", "len", "size"}


@dataclass(frozen=True)
class Keeper:
    """`total += loss` is a sum, `losses.append(loss)` collects, and `h = cell(x, h)` carries."""

    filename: str
    lineno: int
    how: Literal["sum", "collect", "carry"]
    target: ast.expr
    value: ast.expr | None  # None where a method is handed over: `callback=path.append`
    node: ast.AST
    in_function: bool

    @property
    def name(self) -> str:
        """The target's last attribute, or else its variable."""
        return _last_name(self.target)

    @property
    def may_keep_a_graph(self) -> bool:
        return self.how == "carry" or bool(self._kept_terms)

    def rewritten(self, method: str) -> str:
        """The statement with this method called on what it keeps; "" if that cannot be done."""
        terms, kinds = self._kept_terms, ast.Name | ast.Attribute | ast.Call | ast.BinOp
        if not (terms and all(isinstance(term, kinds) for term in terms)):
            return ""
        called = {id(term): ast.Call(ast.Attribute(term, method), [], []) for term in terms}
        return ast.unparse(copy.deepcopy(self.node, called))

    @property
    def _kept_terms(self) -> list[ast.expr]:
        """Those that may have a graph. `total = total + a + b` has two."""
        terms = [self.value] if self.value else []
        whole = getattr(self.node, "value", None)
        is_last = self.how == "sum" and isinstance(whole, ast.BinOp) and whole.right is self.value
        rest = getattr(whole, "left", None) if is_last else None
        while isinstance(rest, ast.BinOp) and isinstance(rest.op, ast.Add | ast.Sub):
            terms += [] if _reads(rest.right, self.target) else [rest.right]
            rest = rest.left
        return [term for term in terms if not _is_plain(term)]


def keepers(trace: Trace, filename: str) -> list[Keeper]:
    """Constructors are left out: they build what is wanted."""
    known = trace.derived(_by_file)
    if filename not in known:
        tree = syntax.tree(trace, filename)
        known[filename] = list(_keepers_in(tree, filename)) if tree else []
    return known[filename]


def collected_by_functions(trace: Trace) -> set[str]:
    """The names of the collections that a callback of the user's might add to."""
    files = trace.derived(source_texts)
    return _collected(keeper for filename in files for keeper in keepers(trace, filename))


def collected_in(source: str) -> set[str]:
    """As `collected_by_functions`, for a file that is in no recording yet."""
    tree = syntax.parsed(source)
    return _collected(_keepers_in(tree, "") if tree else ())


def _collected(found: Iterable[Keeper]) -> set[str]:
    return {
        keeper.name
        for keeper in found
        if keeper.how == "collect" and (keeper.in_function or keeper.value is None)
    }


def _by_file(trace: Trace) -> dict[str, list[Keeper]]:
    return {}


def _keepers_in(tree: ast.Module, filename: str) -> Iterator[Keeper]:
    pending: list[tuple[ast.AST, bool]] = [(tree, False)]
    for node, in_function in pending:
        for how, target, value in _kept_by(node):
            yield Keeper(
                filename, getattr(node, "lineno", 0), how, target, value, node, in_function
            )
        if getattr(node, "name", "") != "__init__":
            inside = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
            pending += [(child, in_function or inside) for child in ast.iter_child_nodes(node)]


def _kept_by(
    node: ast.AST,
) -> Iterator[tuple[Literal["sum", "collect", "carry"], ast.expr, ast.expr | None]]:
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in _COLLECTS and node.args:
            yield "collect", node.func.value, node.args[-1]
        for given in [*node.args, *(keyword.value for keyword in node.keywords)]:
            if isinstance(given, ast.Attribute) and given.attr == "append":
                yield "collect", given.value, None
    elif isinstance(node, ast.AugAssign):
        is_list = isinstance(node.value, ast.List) and node.value.elts
        value = node.value.elts[0] if isinstance(node.value, ast.List) and is_list else node.value
        yield "collect" if is_list else "sum", node.target, value
    elif isinstance(node, ast.Assign):
        first, value = node.targets[0], node.value
        read = {ast.unparse(each) for each in ast.walk(value) if isinstance(each, type(first))}
        if isinstance(value, ast.BinOp) and ast.unparse(first) in read:
            yield "sum", first, value.right if _reads(value.left, first) else value.left
        elif isinstance(first, ast.Subscript) and ast.unparse(first) not in read:
            yield "collect", first.value, value
        else:
            names = set(map(_last_name, ast.walk(value))) - {""}
            for target in getattr(first, "elts", [first]):
                if _last_name(target) in names:
                    yield "carry", target, value


def _reads(value: ast.expr, target: ast.expr) -> bool:
    return ast.unparse(target) in map(ast.unparse, ast.walk(value))


def _last_name(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _is_plain(value: ast.expr) -> bool:
    """Whether the text alone shows that it has no autograd graph."""
    if isinstance(value, ast.BinOp):  # what a loss is scaled by is a number
        sides = [value.left, value.right]
        cut = [side for side in sides if _is_plain(side) and not _is_count(side)]
        return bool(cut) or all(map(_is_plain, sides))
    if isinstance(value, ast.Tuple | ast.List):
        return all(map(_is_plain, value.elts))
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Name):
        return value.func.id in _CUTS_THE_GRAPH
    if isinstance(value, ast.Call):
        return _is_plain(value.func)
    if isinstance(value, ast.Attribute):
        return value.attr in _CUTS_THE_GRAPH - {"float", "int"} or _is_plain(value.value)
    return isinstance(value, ast.Constant | ast.Compare)


def _is_count(value: ast.expr) -> bool:
    is_call = isinstance(value, ast.Call) and _last_name(value.func) in ("len", "size")
    return is_call or isinstance(value, ast.Constant)
