"""Tells the user's code from libraries by where it lies."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType

OWN_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
_TYPED = ("<ipython-input", "<stdin", "<python-input", "<timed", "<magic-timeit")

_entered: list[str] = []  # the folders and files that running recordings were given with --into


@functools.lru_cache(maxsize=1 << 14)
def is_user_file(filename: str) -> bool:
    if filename.startswith("<"):
        # "<string>" is the user's under `python -c`; else it is generated, as by dataclasses.
        return filename.startswith(_TYPED) or (filename == "<string>" and sys.argv[:1] == ["-c"])
    if is_entered(filename):
        return True
    installed = "/site-packages/" in filename or "/dist-packages/" in filename
    ours_or_pythons = filename.startswith((OWN_FOLDER, _STANDARD_LIBRARY))
    return not (installed or ours_or_pythons or filename.endswith((".pyx", ".pxd", ".pxi")))


def prefixes() -> tuple[list[str], list[str]]:
    """`is_user_file` for C: how the user's files begin, and how Python's and ours do."""
    typed = [*_TYPED, *filter(is_user_file, ["<string>"])]
    return [*typed, *_entered], ["<", OWN_FOLDER, _STANDARD_LIBRARY]


def is_entered(filename: str) -> bool:
    return filename.endswith(".py") and filename.startswith(tuple(_entered))


def enter(paths: list[str]) -> None:
    """Has the code at these paths count as the user's, until `leave`."""
    _entered.extend(paths)
    if paths:
        is_user_file.cache_clear()


def leave(paths: list[str]) -> None:
    for path in paths:
        _entered.remove(path)
    if paths:
        is_user_file.cache_clear()


def is_user_code(code: CodeType) -> bool:
    """For tracebacks, to which compiled code adds empty frames named after its own sources."""
    # Built for the stable ABI, Cython makes such a frame by evaluating `_getframe()`.
    is_empty = not (code.co_consts or code.co_varnames or set(code.co_names) - {"_getframe"})
    return not is_empty and is_user_file(code.co_filename)
