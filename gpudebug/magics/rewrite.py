"""Turns our magics at the top of a cell into one call, and leaves the rest to IPython.

A cell magic that runs its body itself breaks top-level `await`, the trailing `;`, tracebacks or
the error status. Here the body stays an ordinary cell, on the same line numbers.
"""

import ast
import linecache
from contextlib import suppress
from typing import Any

import stack_data
from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import cell_magic, leading_indent

from gpudebug.capture import session
from gpudebug.capture.options import CALL_OPTIONS, Options
from gpudebug.errors import GpudebugError
from gpudebug.magics.header import header_length, read_request

_BEGIN = "get_ipython().magics_manager.registry['TraceMagics'].begin"


def transform_lines(lines: list[str]) -> list[str]:
    """Replaces the magics with a call.

    It keeps no state, because IPython also calls it on cells that it never runs.
    """
    length = header_length(lines)
    if not length or (len(lines) == 1 and lines[0].rstrip().endswith("?")):
        return lines
    body = cell_magic(leading_indent(lines[length:])) if lines[length:] else []
    return [f"{_BEGIN}({''.join(lines)!r})\n", *["\n"] * (length - 1), *body]


# Despite its name, this only keeps IPython from applying it when it asks whether a typed cell is
# complete. A terminal must see the `%%` there, or it runs the first line alone.
transform_lines.has_side_effects = True  # type: ignore[attr-defined]


class CallTaps(ast.NodeTransformer):
    """Inserts taps into a cell whose calls are to be traced, or that runs inside such a cell."""

    def visit(self, node: Any) -> Any:
        if not isinstance(node, ast.Module) or not node.body:
            return node
        typed = _typed_cell(node.body[0])
        traced = any(s.options.api for s in session.active) or (typed and _asks_for_calls(typed))
        if not (traced or any(map(_starts_tracing_calls, ast.walk(node)))):
            return node
        from gpudebug.capture.calls import rewrite

        header = [node.body.pop(0)] if typed else []
        tapped = rewrite(node)
        tapped.body[:0] = header
        return tapped


def _starts_tracing_calls(node: ast.AST) -> bool:
    """Whether this node is a call such as `record(api=True)`.

    Code that is already running cannot get taps, so a cell with such a call gets them beforehand.
    """
    match node:
        case ast.Call(ast.Name("record") | ast.Attribute(attr="record"), keywords=keywords):
            return any(keyword.arg in CALL_OPTIONS for keyword in keywords)
    return False


def _typed_cell(statement: ast.stmt) -> str:
    match statement:
        case ast.Expr(ast.Call(function, [ast.Constant(str(typed))])):
            return typed if ast.unparse(function) == _BEGIN else ""
    return ""


def _asks_for_calls(typed: str) -> bool:
    try:
        return Options(**read_request(typed.splitlines(keepends=True)).options).api
    except (GpudebugError, UsageError):  # the cell's first line raises it again
        return False


def show_as_typed(filename: str, typed_lines: list[str]) -> None:
    """Makes tracebacks show the magics in place of the call that they became."""
    entry = linecache.cache.get(filename, ())
    if len(entry) != 4 or not "".join(entry[2][:1]).startswith(_BEGIN):
        return
    header = [f"{line.rstrip()}\n" for line in typed_lines[: header_length(typed_lines)]]
    body = entry[2][len(header) :]
    linecache.cache[filename] = (entry[0], entry[1], header + body, entry[3])
    # IPython 7 restores the cache from a copy of its own.
    getattr(linecache, "_ipython_cache", {})[filename] = linecache.cache[filename]
    # IPython parses a cell to highlight what failed, and a magic is not Python: lend it the tree
    # of the cell with the magics as comments. Should that fail, only the highlight is lost.
    with suppress(Exception):
        comments = [f"#{line[1:]}" if line.strip() else line for line in header]
        parsed = stack_data.Source(filename, comments + body)
        shown = stack_data.Source.for_filename(filename)
        vars(shown).update(vars(parsed), pieces=parsed.pieces, text=shown.text, lines=shown.lines)
        shown._asttext = None
