"""What `gpudebug run` runs: a script, as `python SCRIPT` would, or a module, as `python -m`."""

import ast
import builtins
import importlib
import importlib.util
import runpy
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

from gpudebug.capture.calls import rewrite
from gpudebug.errors import NotFoundError


class Script:
    """`name` names its recording, and `file` holds its code."""

    def __init__(self, word: str) -> None:
        if not Path(word).is_file():
            raise NotFoundError(f"There is no script {word}.")
        self._word = word
        self.file = Path(word).absolute()
        self.name = self.file.stem

    def become_main(self, arguments: list[str], tapped: bool) -> Callable[[], object]:
        """Sets the process up for it, and returns what runs it. May raise SyntaxError."""
        path = str(self.file)
        tree = ast.parse(self.file.read_bytes(), path)
        code = compile(rewrite(tree) if tapped else tree, path, "exec", dont_inherit=True)
        namespace = _new_main([self._word, *arguments])
        loader = SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __loader__=loader, __cached__=None)
        _search_first(self.file.resolve().parent)
        return partial(exec, code, namespace)


class Module:
    """Like `Script`. Its packages are imported only once it runs, so that they are recorded too."""

    def __init__(self, word: str) -> None:
        if not sys.flags.safe_path:
            _search_first(Path.cwd())
        self.name = word
        package, *parts = word.split(".")
        spec = None
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package)
        if spec is None or (parts and spec.submodule_search_locations is None):
            hint = " Leave out -m to run a script." if Path(word).is_file() else ""
            raise NotFoundError(f"There is no module {word}.{hint}")
        self.file = _main_file(spec, parts)

    def become_main(self, arguments: list[str], tapped: bool) -> Callable[[], object]:
        """The loader inserts the taps, as for any module of the user's."""
        _new_main(["-m", *arguments])
        # What Python itself calls: `run_module` would put the old `__main__` back before atexit.
        return partial(runpy._run_module_as_main, self.name)  # type: ignore[attr-defined]


def _main_file(spec: ModuleSpec, parts: list[str]) -> Path | None:
    """None if it cannot be told without importing, as when a package extends its own path."""
    for part in [*parts, "__main__"]:
        if spec.submodule_search_locations is None:
            break
        if not (inner := PathFinder.find_spec(part, list(spec.submodule_search_locations))):
            return None
        spec = inner
    return Path(spec.origin) if spec.has_location and spec.origin else None


def _new_main(argv: list[str]) -> dict[str, object]:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    vars(main)["__builtins__"] = builtins
    sys.argv = argv
    return vars(main)


def _search_first(folder: Path) -> None:
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(folder)]
    importlib.invalidate_caches()
