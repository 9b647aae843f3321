"""MindSpore's line: `[LEVEL] SUBMODULE(pid,process):TIME [file:line] function] text`."""

import functools
import logging
import sys
from datetime import datetime
from pathlib import Path

from gpudebug.cells import cell_name
from gpudebug.log.levels import name_of


def submodule_of(record: logging.LogRecord) -> str:
    return record.name.removeprefix("gpudebug.")


def short_filename(filename: str) -> str:
    """`In[3]` for a cell, else the path from the file's outermost package on."""
    return cell_name(filename) or _relative_to_package(filename)


@functools.lru_cache(maxsize=1024)
def _relative_to_package(filename: str) -> str:
    path = Path(filename)
    top = path
    for folder in path.parents:
        if not (folder / "__init__.py").is_file():
            break
        top = folder
    return str(path.relative_to(top.parent))


class LineFormatter(logging.Formatter):
    """Formats a record as MindSpore's line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created)
        milliseconds, microseconds = divmod(moment.microsecond, 1000)
        return (
            f"[{name_of(record.levelno)}] {submodule_of(record)}"
            f"({record.process},{record.processName}):"
            f"{moment:%Y-%m-%d-%H:%M:%S}.{milliseconds:03}.{microseconds:03} "
            f"[{short_filename(record.pathname)}:{record.lineno}] {record.funcName}] "
            f"{record.message}"
        )


class StderrHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to whatever `sys.stderr` is at the time, as notebooks and test runners replace it."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(LineFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)
