"""What the reader of each kind of file reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpudebug.errors import FormatError, StorageError
from gpudebug.formats.dumps.names import Operator
from gpudebug.store.tensors.payload import file_bytes
from gpudebug.store.trace import Bytes


class FileData:
    """Reads a listed file's bytes on demand, and refuses if the file has changed since."""

    def __init__(self, path: Path, read: Callable[[Path], Bytes] = file_bytes) -> None:
        self._path, self._read = path, read
        self._listed = self._version()

    def __call__(self) -> Bytes:
        try:
            if self._version() != self._listed:
                raise ValueError("it has changed since it was loaded; load it again")
            return self._read(self._path)
        except OSError as error:
            raise StorageError(f"Cannot read {self._path}: {error.strerror or error}.") from error
        except ValueError as error:
            raise FormatError(f"Cannot read {self._path}: {error}.") from error

    def _version(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


@dataclass(eq=False)
class FoundTensor:
    """One tensor in a dump file. Its values have not been read."""

    path: Path
    operator: Operator
    io: str
    slot: int
    columns: dict[str, Any]  # of TENSORS
    data: FileData | None = None  # the tensors of one blob share the same object


@dataclass
class Found:
    """Collects the tensors, overflows and problems in the files that have been listed."""

    tensors: list[FoundTensor] = field(default_factory=list)
    overflows: list[tuple[Path, dict[str, Any]]] = field(default_factory=list)  # rows of OVERFLOWS
    problems: list[tuple[Path, str]] = field(default_factory=list)  # what was skipped, and why
    remarks: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # all that were read
