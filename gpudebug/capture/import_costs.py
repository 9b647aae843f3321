"""Measures the host memory that imports take, so that it does not pass for the code's own.

Python holds a `_ModuleLockManager` around each first import. Standing in for that class, and not
for the import function, puts no frame of ours into an import's tracebacks and warnings.
"""

import sys
from contextlib import suppress
from typing import Any

from gpudebug.heap import process

_bootstrap: Any = sys.modules["_frozen_importlib"]
_ModuleLockManager: Any = _bootstrap._ModuleLockManager


class ImportCosts:
    """Adds up what the imports between its creation and `close` left in `process.figures`."""

    def __init__(self) -> None:
        self.total = process.Figures()
        self._running: set[object] = set()
        self._before = process.Figures()
        _meters.append(self)
        _bootstrap._ModuleLockManager = _MeasuredImport

    def close(self) -> None:
        _meters.remove(self)
        if not _meters:
            _bootstrap._ModuleLockManager = _ModuleLockManager

    def begin(self, an_import: object) -> None:
        if not self._running:
            self._before = process.figures()
        self._running.add(an_import)

    def end(self, an_import: object) -> None:
        is_last = self._running == {an_import}
        self._running.discard(an_import)
        if is_last:
            columns = zip(self.total, process.figures(), self._before, strict=True)
            self.total = process.Figures(*(total + now - then for total, now, then in columns))


_meters: list[ImportCosts] = []


class _MeasuredImport(_ModuleLockManager):  # type: ignore[misc]
    def __enter__(self) -> None:
        self._tell("begin")
        try:
            super().__enter__()
        except BaseException:
            self._tell("end")
            raise

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._tell("end")

    def _tell(self, event: str) -> None:
        with suppress(Exception):  # out of memory or of file descriptors; the import goes on
            for meter in _meters[:]:
                getattr(meter, event)(self)
