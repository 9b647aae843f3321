"""Finds out how the reader of a report can reach gpudebug and the recording."""

import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from gpudebug.analysis.next_steps import Reader, for_reader
from gpudebug.analysis.report import Report, report
from gpudebug.capture import history, session_writer
from gpudebug.errors import GpudebugError
from gpudebug.heap import inert, roots
from gpudebug.replay import destination
from gpudebug.replay.data_file import data_path
from gpudebug.store.filenames import is_user_file
from gpudebug.store.trace import Trace

MAX_NAMES_TRIED = 100


def report_for(trace: Trace, reader: Reader | None = None) -> Report:
    """The report, with its next steps worded for `reader`, or else for the calling code."""
    reader, parts = reader or in_python(trace), report(trace)
    sections = (parts.alerts, parts.memory, parts.remarks, parts.footer)
    return Report(*([for_reader(finding, reader) for finding in found] for found in sections))


def at_shell(path: Path | None) -> Reader:
    """The reader of a command's output."""
    command = "gpudebug"
    if not shutil.which(command):
        command = shlex.join([sys.executable, "-m", command])
    return Reader(command, package="", path=str(path or ""), ran_here=False, free_name=_free_name)


def in_python(trace: Trace) -> Reader:
    shell = roots.find_shell()
    names = _visible_names(shell)
    package = next((name for name, value in names if value is sys.modules["gpudebug"]), "")
    has_magics = bool(shell and shell.find_line_magic("gpu_release"))
    kinds = inert.loaded("gpudebug.recording", "Recording")
    recordings = [(name, value._source) for name, value in names if inert.is_a(value, kinds)]
    latest = next(reversed(session_writer.active), None) or next(history.recent(), None)
    return Reader(
        has_magics=has_magics,
        package=package,
        variable=next((name for name, source in recordings if _is_same(source, trace)), ""),
        path=str(trace.path or ""),
        is_last=bool(latest and _is_same(latest, trace)),
        ran_here=_ran_here(trace),
        free_name=_free_name,
    )


def _free_name(name: str) -> str:
    """`nan-2.ipynb`, if the user has made `nan.ipynb` their own."""
    wanted = Path(name)
    for number in range(1, MAX_NAMES_TRIED):
        path = wanted.with_stem(f"{wanted.stem}-{number}") if number > 1 else wanted
        with suppress(GpudebugError, OSError):
            destination.check_destination(path)
            destination.check_data_is_unshared(path, data_path(path), new_mark="")
            return str(path)
    return name


def _visible_names(shell: Any) -> list[tuple[str, Any]]:
    """A notebook's variables, or else those of the user's code that asks for the report."""
    names = shell.user_ns if shell else vars(sys.modules["__main__"])
    frame = None if shell else sys._getframe()
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame:
        names = frame.f_globals | dict(inert.frame_variables(frame))
    return [
        (name, value)
        for name, value in list(dict.items(names))
        if type(name) is str and name.isidentifier() and not name.startswith("_")
    ]


def _is_same(source: Any, trace: Trace) -> bool:
    """`source` is a trace, or a session, which makes a new trace for each look."""
    ours, theirs = ((each.meta.get("pid"), each.meta.get("started_ns")) for each in (source, trace))
    return source is trace or (None not in ours and ours == theirs)


def _ran_here(trace: Trace) -> bool:
    # Containers give every run the same process id. The kernel rounds a start time to a second.
    born_ns = (psutil.Process().create_time() - 1) * 1e9
    return trace.meta.get("pid") == os.getpid() and trace.meta.get("started_ns", 0) >= born_ns
