"""Measures the host memory that imports take, so that it does not pass for the code's own.

Python holds a `_ModuleLockManager` around each first import. Standing in for that class, and not
for the import function, puts no frame of ours into an import's tracebacks and warnings.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any

from gpudebug.capture._recorder import is_muted
from gpudebug.heap import process

_bootstrap: Any = sys.modules["_frozen_importlib"]
_ModuleLockManager: Any = _bootstrap._ModuleLockManager


class ImportSpans:
    """Until `close`, calls `notify` with True when importing begins, and with False when it ends.

    The imports of gpudebug's background threads do not count, as the code runs on beside them.
    """

    def __init__(self, notify: Callable[[bool], object], with_own_threads: bool = False) -> None:
        self._notify, self._with_own_threads = notify, with_own_threads
        self._thread = get_ident()
        self._running: set[object] = set()
        _meters.append(self)
        _bootstrap._ModuleLockManager = _MeasuredImport

    def close(self) -> None:
        _meters.remove(self)
        if not _meters:
            _bootstrap._ModuleLockManager = _ModuleLockManager

    def begin(self, an_import: object) -> None:
        if is_muted() and get_ident() != self._thread and not self._with_own_threads:
            return
        if not self._running:
            self._notify(True)
        self._running.add(an_import)

    def end(self, an_import: object) -> None:
        is_last = self._running == {an_import}
        self._running.discard(an_import)
        if is_last:
            self._notify(False)


class ImportCosts(ImportSpans):
    """Adds up what all imports left in `process.figures`."""

    def __init__(self) -> None:
        self.total = self._before = process.Figures()
        super().__init__(self._measure, with_own_threads=True)

    def _measure(self, is_importing: bool) -> None:
        if is_importing:
            self._before = process.figures()
        else:
            columns = zip(self.total, process.figures(), self._before, strict=True)
            self.total = process.Figures(*(total + now - then for total, now, then in columns))


_meters: list[ImportSpans] = []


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
