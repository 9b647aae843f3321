"""What the user's source says about a line: its loop, and the names that are still to be used."""

import ast
import functools
import keyword
import re
import textwrap
import warnings
from typing import Any

from gpudebug.analysis.memory.lines import source_texts
from gpudebug.store.trace import Trace

_MAGIC = re.compile(r"^([ \t]*)(?:[\w, ]+= *)?(?:%%?|!!?)[A-Za-z./].*", re.MULTILINE)
_Loop = ast.For | ast.AsyncFor | ast.While
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def tree(trace: Trace, filename: str) -> ast.Module | None:
    return parsed(_source(trace, filename))


def loops(trace: Trace, filename: str, lineno: int) -> list[range]:
    """The lines of each loop around a line in its own function, outermost first."""
    found: list[range] = []
    for node in _around(trace, filename, lineno):
        if isinstance(node, _Function):
            found = []
        elif isinstance(node, _Loop):
            body = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
            found += [body] if lineno in body else []
    return found


def innermost_loop(trace: Trace, filename: str, lineno: int) -> range | None:
    return next(reversed(loops(trace, filename, lineno)), None)


def loop_headed_by(trace: Trace, filename: str, lineno: int) -> range | None:
    """All the lines of the loop whose `for` or `while` this line is."""
    for node in _around(trace, filename, lineno):
        if isinstance(node, _Loop) and lineno < node.body[0].lineno:
            return range(node.lineno, (node.body[-1].end_lineno or 0) + 1)
    return None


def goes_over_layers(trace: Trace, filename: str, lineno: int) -> bool:
    """Whether a line is in a loop that calls each item, as `for f in layers: x = f(x)` does."""
    loops = [node for node in _around(trace, filename, lineno) if isinstance(node, ast.For)]
    if not loops:
        return False
    items = {node.id for node in ast.walk(loops[-1].target) if isinstance(node, ast.Name)}
    callees = (node.func for node in ast.walk(loops[-1]) if isinstance(node, ast.Call))
    return any(
        isinstance(node, ast.Name) and node.id in items
        for callee in callees
        if isinstance(callee, ast.Name | ast.Subscript)
        for node in ast.walk(callee)
    )


def function_start(trace: Trace, filename: str, lineno: int) -> int:
    """The first line of the function around a line; 0 outside any."""
    around = _around(trace, filename, lineno)
    return max((node.lineno for node in around if isinstance(node, _Function)), default=0)


def names_at(trace: Trace, filename: str, lineno: int, use: type[ast.expr_context]) -> set[str]:
    """The variables and attributes that a line's simple statements read (`ast.Load`) or bind."""
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in _nodes_at(trace, filename, lineno)
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, use)
    }


def in_comprehension(trace: Trace, filename: str, lineno: int) -> bool:
    return any(isinstance(node, ast.comprehension) for node in _nodes_at(trace, filename, lineno))


def names_still_used(trace: Trace, filename: str, lineno: int) -> set[str] | None:
    """The names that cannot be cleared at `statement_start`; None if that is unknown.

    The line's function or module may read them from there on, or bind them on the way to the line.
    """
    around = _around(trace, filename, lineno)
    if len(around) < 2:
        return None
    start = max(at for at, node in enumerate(around) if isinstance(node, _Function | ast.Module))
    scope, *blocks = around[start:]
    # A loop comes back to its first line, and a function may be called from anywhere.
    repeated = [node for node in blocks if isinstance(node, _Loop)]
    passed = _from_last_gap(trace, filename, lineno)
    first = min(map(_first_line, repeated + passed))
    inner = [node for node in ast.walk(scope) if isinstance(node, _Function | ast.Lambda)]
    updated = {node.target for node in ast.walk(scope) if isinstance(node, ast.AugAssign)}
    bound = set()
    if len(passed) > 1 or hasattr(passed[0], "body"):
        nodes = [node for statement in passed for node in ast.walk(statement)]
        bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
        bound |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return bound | {
        name.id
        for part in [scope, *(node for node in inner if node is not scope)]
        for name in ast.walk(part)
        if isinstance(name, ast.Name)
        and (isinstance(name.ctx, ast.Load) or name in updated)
        and (part is not scope or name.lineno >= first)
    }


def statement_start(trace: Trace, filename: str, lineno: int) -> int:
    """The nearest line, up to this one, before which a statement can be put."""
    passed = _from_last_gap(trace, filename, lineno)
    return _first_line(passed[0]) if passed else lineno


def with_block(trace: Trace, filename: str, lineno: int) -> range:
    """The lines of the innermost `with` statement around a line; empty if there is none."""
    blocks = [node for node in _around(trace, filename, lineno) if isinstance(node, ast.With)]
    return range(blocks[-1].lineno, (blocks[-1].end_lineno or 0) + 1) if blocks else range(0)


def called_names(trace: Trace, filename: str, linenos: range) -> list[tuple[int, str]]:
    """The line and the dotted name of each call that begins on these lines, outermost first."""
    modules = _around(trace, filename, linenos.start)[:1]
    calls = [node for module in modules for node in ast.walk(module) if isinstance(node, ast.Call)]
    named = [(call.lineno, ast.unparse(call.func)) for call in calls if call.lineno in linenos]
    return [call for call in named if re.fullmatch(r"[\w.]+", call[1])]


def may_be_raise(trace: Trace, filename: str, lineno: int) -> bool:
    around = _around(trace, filename, lineno)
    return len(around) < 2 or any(isinstance(node, ast.Raise) for node in around)


def is_repeated(trace: Trace, filename: str, lineno: int) -> bool:
    """Whether a line is in a loop or a comprehension of its own function, or in its header."""
    around = _around(trace, filename, lineno)
    scopes = [at for at, node in enumerate(around) if isinstance(node, _Function | ast.Module)]
    inside = around[scopes[-1] + 1 :] if scopes else []
    repeating = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    return any(isinstance(node, _Loop) for node in inside) or any(
        isinstance(node, repeating) and node.lineno <= lineno <= (node.end_lineno or 0)
        for statement in inside[-1:]
        for node in ast.walk(statement)
    )


def _from_last_gap(trace: Trace, filename: str, lineno: int) -> list[ast.stmt]:
    """The statements around a line, from the innermost that begins a line and is no `elif`."""
    around = [node for node in _around(trace, filename, lineno) if isinstance(node, ast.stmt)]
    texts = _plain(_source(trace, filename)).split("\n")
    for at, node in reversed(list(enumerate(around))):
        text = texts[node.lineno - 1]
        if not text[: node.col_offset].strip() and not re.match(r"\s*elif\b", text):
            return around[at:]
    return around


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])


def _nodes_at(trace: Trace, filename: str, lineno: int) -> list[ast.AST]:
    simple = [node for node in _around(trace, filename, lineno) if not hasattr(node, "body")]
    return [node for statement in simple for node in ast.walk(statement)]


def _around(trace: Trace, filename: str, lineno: int) -> list[ast.Module | ast.stmt]:
    """The module, and the statements that contain a line, outermost first."""
    known = trace.derived(_known_places)
    if (filename, lineno) not in known:
        found: list[Any] = [module] if (module := tree(trace, filename)) else []
        for node in found:
            found += [
                child
                for child in ast.iter_child_nodes(node)
                if isinstance(child, ast.ExceptHandler | ast.match_case)
                or (isinstance(child, ast.stmt) and _spans(child, lineno))
            ]
        known[filename, lineno] = [n for n in found if isinstance(n, ast.Module | ast.stmt)]
    return known[filename, lineno]


def _spans(node: ast.stmt, lineno: int) -> bool:
    return _first_line(node) <= lineno <= (node.end_lineno or 0)


def _known_places(trace: Trace) -> dict[tuple[str, int], list[ast.Module | ast.stmt]]:
    return {}


def _source(trace: Trace, filename: str) -> str:
    return "\n".join(trace.derived(source_texts).get(filename, []))


@functools.lru_cache(maxsize=4)
def parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_plain(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


@functools.lru_cache(maxsize=4)
def _plain(source: str) -> str:
    """As Python. A line magic becomes a list of its words, since it may read any of them."""

    def as_python(line: re.Match[str]) -> str:
        if line[0].startswith("%%"):
            return ""
        words = [word for word in re.findall(r"\w+", line[0]) if word.isidentifier()]
        return f"{line[1]}[{', '.join(word for word in words if not keyword.iskeyword(word))}]"

    return textwrap.dedent(_MAGIC.sub(as_python, source))
