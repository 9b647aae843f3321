"""What the user's source says about a line: its loop, and the names that are still to be used."""

import ast
import functools
import re
import textwrap
import warnings

from gpudebug.analysis.memory.lines import source_texts
from gpudebug.store.trace import Trace

_MAGIC = re.compile(r"^([ \t]*)(?:[\w, ]+= *)?(?:%%?|!!?)[A-Za-z./].*", re.MULTILINE)
_Loop = ast.For | ast.AsyncFor | ast.While
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def innermost_loop(trace: Trace, filename: str, lineno: int) -> range | None:
    """The lines of the innermost loop around a line, which must be in the same function."""
    loop = None
    for node in _around(trace, filename, lineno):
        if isinstance(node, _Function):
            loop = None
        elif isinstance(node, _Loop):
            body = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
            loop = body if lineno in body else loop
    return loop


def names_still_used(trace: Trace, filename: str, lineno: int) -> set[str] | None:
    """What the line's function or module may read from that line on; None if that is unknown."""
    around = _around(trace, filename, lineno)
    if len(around) < 2:
        return None
    start = max(at for at, node in enumerate(around) if isinstance(node, _Function | ast.Module))
    scope, *blocks = around[start:]
    # A loop comes back to its first line, and a function may be called from anywhere.
    repeated = [node for node in blocks if isinstance(node, _Loop)]
    first = getattr((repeated or around[-1:])[0], "lineno", lineno)
    inner = [node for node in ast.walk(scope) if isinstance(node, _Function | ast.Lambda)]
    updated = {node.target for node in ast.walk(scope) if isinstance(node, ast.AugAssign)}
    return {
        name.id
        for part in [scope, *(node for node in inner if node is not scope)]
        for name in ast.walk(part)
        if isinstance(name, ast.Name)
        and (isinstance(name.ctx, ast.Load) or name in updated)
        and (part is not scope or name.lineno >= first)
    }


def statement_start(trace: Trace, filename: str, lineno: int) -> int:
    """The first line of the statement that a line belongs to."""
    around = _around(trace, filename, lineno)
    return getattr(around[-1], "lineno", lineno) if around else lineno


def _around(trace: Trace, filename: str, lineno: int) -> list[ast.Module | ast.stmt]:
    """The module, and the statements that contain a line, outermost first."""
    tree = _parsed("\n".join(trace.derived(source_texts).get(filename, [])))
    if tree is None:
        return []
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return [tree, *(node for node in statements if node.lineno <= lineno <= (node.end_lineno or 0))]


@functools.lru_cache(maxsize=4)
def _parsed(source: str) -> ast.Module | None:
    plain = _MAGIC.sub(lambda line: line[1] and f"{line[1]}pass", source)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(textwrap.dedent(plain))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
