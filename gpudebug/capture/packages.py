"""Finds the packages that `--into` names."""

import difflib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from contextlib import suppress

from gpudebug.errors import UsageError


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
