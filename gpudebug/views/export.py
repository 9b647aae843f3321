"""Chooses the writer for an export. It is above `formats/` because the HTML page is a view."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpudebug.errors import UsageError
from gpudebug.store.inputs import check_is_no_input
from gpudebug.store.trace import Trace


class Writer(NamedTuple):
    """An export format. `write` imports its module only when it is called."""

    suffix: str
    write: Callable[[Trace, Path], list[Path]]  # returns the files that it wrote


def _write_rmm(trace: Trace, path: Path) -> list[Path]:
    from gpudebug.formats.rmm.writer import write

    return write(trace, path)


def _write_perfetto(trace: Trace, path: Path) -> list[Path]:
    from gpudebug.formats.perfetto import write

    return write(trace, path)


def _write_html(trace: Trace, path: Path) -> list[Path]:
    from gpudebug.views.page import write

    return write(trace, path)


def _write_npz(trace: Trace, path: Path) -> list[Path]:
    from gpudebug.formats.dumps.writers import write_npz

    return write_npz(trace, path)


def _write_npy(trace: Trace, path: Path) -> list[Path]:
    from gpudebug.formats.dumps.writers import write_npy

    return write_npy(trace, path)


def _write_dumpdata(trace: Trace, path: Path) -> list[Path]:
    from gpudebug.formats.dumps.writers import write_dumpdata

    return write_dumpdata(trace, path)


WRITERS = {
    "rmm": Writer(".csv", _write_rmm),
    "perfetto": Writer(".json", _write_perfetto),
    "html": Writer(".html", _write_html),
    "npz": Writer(".npz", _write_npz),
    "npy": Writer(".npy", _write_npy),
    "dumpdata": Writer(".dump", _write_dumpdata),
}


def export(trace: Trace, path: Path, format: str | None = None) -> list[Path]:
    by_suffix = {writer.suffix: name for name, writer in WRITERS.items()}
    name = format.lower() if format else by_suffix.get(path.suffix.lower())
    if name not in WRITERS:
        known = ", ".join(f"{name} ({suffix})" for suffix, name in by_suffix.items())
        problem = f"Unknown format {format!r}" if format else f"No format goes by {path.name!r}"
        raise UsageError(f"{problem}. Name one of: {known}.")
    check_is_no_input(path)  # before the work; a writer checks each file again
    return WRITERS[name].write(trace, path)
