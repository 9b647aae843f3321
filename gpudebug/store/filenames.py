"""Tells the user's code from libraries by where it lies."""

import difflib
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import CodeType

from gpudebug.errors import UsageError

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


def package_paths(name: str) -> list[str]:
    """Where a package or a module lies. It imports nothing."""
    package, *parts = name.split(".")
    if package == "gpudebug" or package in sys.stdlib_module_names:
        raise UsageError(
            f"--into {name}: gpudebug itself runs on that code, so it cannot be traced."
        )
    spec = None
    if all(part.isidentifier() for part in (package, *parts)):
        with suppress(ValueError):  # a module that was made by hand
            spec = importlib.util.find_spec(package)
    for part in parts:
        folders = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders)) if folders else None
    if spec and spec.submodule_search_locations:
        return [f"{folder}{os.sep}" for folder in spec.submodule_search_locations]
    if spec and str(spec.origin).endswith(".py"):
        return [str(spec.origin)]
    if spec:
        raise UsageError(f"--into {name}: that module is compiled, so it has no lines to show.")
    raise UsageError(f"--into {name}: there is no such package.{_suggestion(name)}")


def _suggestion(name: str) -> str:
    """A package is often installed under another name than it is imported by."""
    provided = importlib.metadata.packages_distributions()
    plain = name.lower().replace("_", "-")
    found = [
        k for k, given in provided.items() if plain in (x.lower().replace("_", "-") for x in given)
    ]
    found = found or difflib.get_close_matches(name.lower(), provided, 1)
    return f" Did you mean {found[0]}? Give the name that `import` takes." if found else ""


def is_user_code(code: CodeType) -> bool:
    """For tracebacks, to which compiled code adds empty frames named after its own sources."""
    # Built for the stable ABI, Cython makes such a frame by evaluating `_getframe()`.
    is_empty = not (code.co_consts or code.co_varnames or set(code.co_names) - {"_getframe"})
    return not is_empty and is_user_file(code.co_filename)
