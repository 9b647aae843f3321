"""Which reader or writer serves a path."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from gpudebug.errors import FormatError, NotFoundError, StorageError, UsageError
from gpudebug.plugins import resolve, resolve_all
from gpudebug.store.trace import Trace

# Modules that are Readers, asked in this order.
READERS = [
    "store.archive",
    "formats.torch_snapshot",
    "formats.dumps.reader",
    "formats.rmm.reader",
    "formats.mindspore_log",
    "formats.vitals_text",
]

# Format -> its usual suffix, and a function (trace, path) that returns the files it wrote.
WRITERS = {
    "rmm": (".csv", "formats.rmm.writer:write"),
    "perfetto": (".json", "formats.perfetto:write"),
    "html": (".html", "views.page:write"),
    "npz": (".npz", "formats.dumps.writers:write_npz"),
    "npy": (".npy", "formats.dumps.writers:write_npy"),
    "dumpdata": (".dump", "formats.dumps.writers:write_dumpdata"),
}

HEAD_BYTES = 1 << 20


class Reader(Protocol):
    DESCRIPTION: str  # completes "gpudebug reads ...", such as "RMM logs"

    def claims(self, path: Path, head: bytes) -> bool:
        """`head` is the start of the file; empty for a folder, or a path that does not exist."""

    def read(self, path: Path) -> Trace: ...


def load(path: Path) -> Trace:
    try:
        head = b""
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
        readers: Iterator[Reader] = resolve_all(READERS)
        for reader in readers:
            if reader.claims(path, head):
                return reader.read(path)
    except (NotFoundError, StorageError):
        raise
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error
    if not path.exists():
        raise NotFoundError(f"There is no file or folder {path}.")
    if path.is_file() and not head:
        raise FormatError(f"{path} is empty.")
    known = ", ".join(reader.DESCRIPTION for reader in resolve_all(READERS))
    raise FormatError(f"{path} is in no format that gpudebug reads. It reads {known}.")


def export(trace: Trace, path: Path, format: str | None = None) -> list[Path]:
    by_suffix = {suffix: name for name, (suffix, _) in WRITERS.items()}
    name = format.lower() if format else by_suffix.get(path.suffix.lower())
    if name not in WRITERS:
        known = ", ".join(f"{name} ({suffix})" for suffix, name in by_suffix.items())
        problem = f"Unknown format {format!r}" if format else f"No format goes by {path.name!r}"
        raise UsageError(f"{problem}. Name one of: {known}.")
    written: list[Path] = resolve(WRITERS[name][1])(trace, path)
    return written
