"""Writes log records and Python warnings into the recording, and lets both through unchanged."""

import logging
import os
import sys
import threading
import warnings
from types import FrameType
from typing import Any

from gpudebug import log
from gpudebug.capture.interrupts import uninterrupted
from gpudebug.capture.probe import Probe
from gpudebug.log.layout import short_filename, submodule_of
from gpudebug.log.levels import name_of
from gpudebug.store.filenames import is_user_file
from gpudebug.store.tables.logs import LOGS, SEVERITY, WARNINGS_SUBMODULE


class LogProbe(Probe):
    def start(self) -> None:
        log.apply_environment()
        self._handler = _Handler(self)
        log.PARENT.addHandler(self._handler)
        self._hook = warnings.showwarning = _WarningHook(self, warnings.showwarning)

    def stop(self, error: BaseException | None) -> None:
        log.PARENT.removeHandler(self._handler)
        self._handler.close()
        del self._handler
        # If the user's code has put its own hook over ours, ours stays, and only passes on.
        self._hook.probe = None
        while isinstance(hook := warnings.showwarning, _WarningHook) and hook.probe is None:
            warnings.showwarning = hook.replaced

    def write(self, filename: str, **row: Any) -> None:
        if not self.session.running:  # in a forked child
            return
        with self.session.guard("Recording a log record"):
            if self.session.is_crowded(LOGS) and SEVERITY.get(row["level"], 0) < SEVERITY["ERROR"]:
                self.session.note_bound("dropped", "later log records are kept only from ERROR up")
                return
            name = self.session.sources.display_name(filename) if is_user_file(filename) else None
            self.session.append(
                LOGS,
                time_ns=self.session.now_ns(),
                filename=name if name and name != filename else short_filename(filename),
                pid=os.getpid(),
                thread=threading.get_native_id(),
                **row,
            )


class _Handler(logging.Handler):
    def __init__(self, probe: LogProbe) -> None:
        super().__init__()
        self._probe = probe

    @uninterrupted
    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = self.format(record)
        except Exception:  # arguments that do not fit; the handler for stderr says so
            message = str(record.msg)
        self._probe.write(
            record.pathname,
            level=name_of(record.levelno),
            submodule=submodule_of(record),
            message=message,
            lineno=record.lineno,
            function=record.funcName,
        )


class _WarningHook:
    def __init__(self, probe: LogProbe, replaced: Any) -> None:
        self.probe: LogProbe | None = probe
        self.replaced = replaced

    def __call__(
        self, message: Any, category: type, filename: str, lineno: int, *rest: Any, **named: Any
    ) -> None:
        if probe := self.probe:
            probe.write(
                filename,
                level="WARNING",
                submodule=WARNINGS_SUBMODULE,
                message=f"{category.__name__}: {message}",
                lineno=lineno,
                function=_function_at(filename, lineno),
            )
        self.replaced(message, category, filename, lineno, *rest, **named)


def _function_at(filename: str, lineno: int) -> str:
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename, frame.f_lineno) != (filename, lineno):
        frame = frame.f_back
    return frame.f_code.co_name if frame else ""
