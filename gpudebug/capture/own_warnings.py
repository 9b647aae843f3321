"""Keeps what our own code does to the warning filters away from the user's code.

pandas, Matplotlib and we call `warnings.catch_warnings`, which acts on the whole process: it swaps
the filters of every thread, and makes Python forget which warnings it has already shown. For our
code, and for what it calls while muted, it is replaced by a block whose filters match in that
thread only, and nothing is forgotten. All other code gets the originals.
"""

import functools
import re
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from gpudebug.capture._recorder import is_muted

Filter = tuple[Any, ...]  # action, message, category, module, line

_ANY_TEXT, _NO_TEXT = re.compile(""), re.compile("(?!)")


class _InThisThread(threading.local):
    """A filter's message pattern that matches nothing in other threads, or when it is copied."""

    match, pattern = _NO_TEXT.match, _NO_TEXT.pattern

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)


class _OpenBlocks(threading.local):
    """This thread's `catch_warnings` blocks, each with the filters that were added within it."""

    def __init__(self) -> None:
        self.stack: list[tuple[object, list[tuple[list[Filter], Filter]]]] = []


_blocks = _OpenBlocks()


def install() -> None:
    """For good: a thread that is inside a block could not leave it through the originals."""
    kind = warnings.catch_warnings
    _divert(kind, "__enter__", _enter, _is_entered_by_us)
    _divert(kind, "__exit__", _exit, _is_innermost)
    _divert(warnings, "_add_filter", _add_filter, lambda *_: bool(_blocks.stack) or is_muted())


def _divert(owner: Any, name: str, ours: Callable[..., Any], applies: Callable[..., bool]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def choose(*arguments: Any, **keywords: Any) -> Any:
        return (ours if applies(*arguments) else original)(*arguments, **keywords)

    setattr(owner, name, choose)


def _is_entered_by_us(block: object) -> bool:
    caller = sys._getframe(1).f_back
    in_our_module = caller and str(caller.f_globals.get("__name__")).startswith("gpudebug.")
    return bool(in_our_module or _blocks.stack) or is_muted()


def _is_innermost(block: object, *exception: object) -> bool:
    return bool(_blocks.stack) and _blocks.stack[-1][0] is block


def _enter(block: Any) -> list[Any] | None:
    _blocks.stack.append((block, []))
    if block._record:
        warnings.simplefilter("ignore")
    if block._filter is not None:
        warnings.simplefilter(*block._filter)
    return [] if block._record else None


def _exit(block: Any, *exception: object) -> None:
    for filters, added in _blocks.stack.pop()[1]:
        del added[1].match  # the user's own block may have copied the filter meanwhile
        if added in filters:
            filters.remove(added)


def _add_filter(*item: Any, append: bool) -> None:
    """Outside a block the filter stays, as a library expects of one that it adds on import."""
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    if _blocks.stack:
        action, message, *rest = item
        pattern: Any = _InThisThread()
        pattern.match = (message or _ANY_TEXT).match
        # Showing a warning would reach the user.
        item = ("error" if action == "error" else "ignore", pattern, *rest)
        _blocks.stack[-1][1].append((filters, item))
    elif item in filters:
        return
    filters.insert(len(filters) if append else 0, item)
