"""Finds the reader for a path. The writers are listed in `views/export.py`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from gpudebug.errors import FormatError, NotFoundError, StorageError
from gpudebug.formats import recordings
from gpudebug.store import recovery
from gpudebug.store.trace import Trace

HEAD_BYTES = 1 << 20


class Reader(Protocol):
    """A module that recognises one file format and reads it."""

    DESCRIPTION: str  # completes "gpudebug reads ...", such as "RMM logs"

    def claims(self, path: Path, head: bytes) -> bool:
        """`head` is the start of the file; empty for a folder, or a path that does not exist."""

    def read(self, path: Path) -> Trace: ...


def readers() -> Iterator[Reader]:
    """The readers, in the order in which they are asked. Each is imported when its turn comes."""
    yield recordings
    yield recovery

    from gpudebug.formats import torch_snapshot

    yield torch_snapshot

    import gpudebug.formats.dumps.reader

    yield gpudebug.formats.dumps.reader

    import gpudebug.formats.rmm.reader

    yield gpudebug.formats.rmm.reader

    from gpudebug.formats import mindspore_log

    yield mindspore_log

    from gpudebug.formats import vitals_text

    yield vitals_text


def load(path: Path) -> Trace:
    try:
        head = b""
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES)
        for reader in readers():
            if reader.claims(path, head):
                trace = reader.read(path)
                trace.inputs = [file.absolute() for file in trace.inputs or [path]]
                return trace
    except (NotFoundError, StorageError):
        raise
    except MemoryError:
        raise FormatError(
            f"{path} does not fit in this process's memory. Load a smaller part of it."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error
    if not path.exists():
        raise NotFoundError(f"There is no file or folder {path}.")
    if path.is_file() and not head:
        raise FormatError(f"{path} is empty.")
    known = ", ".join(reader.DESCRIPTION for reader in readers())
    raise FormatError(f"{path} is in no format that gpudebug reads. It reads {known}.")
