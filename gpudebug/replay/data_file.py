"""The bytes that a replay reads by offset."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from gpudebug.errors import FormatError
from gpudebug.store.calls import CallLog, Saved
from gpudebug.store.trace import map_file

_CHUNK_BYTES = 1 << 24
_MARK_BYTES = 16


class DataFile:
    """The file of saved bytes beside a replay.

    Offsets are handed out at once, but the bytes are read from the recording only when the file is
    written.
    """

    def __init__(self, log: CallLog) -> None:
        self._log = log
        self._offsets: dict[Saved | bytes, int] = {}
        self.nbytes = 0

    def add(self, data: Saved | bytes) -> int:
        if data not in self._offsets:
            self._offsets[data] = self.nbytes
            self.nbytes += len(data) if isinstance(data, bytes) else data.nbytes
        return self._offsets[data]

    def write(self, file: BinaryIO) -> str:
        """Writes the file, and returns the mark at its end by which the replay recognises it."""
        digest = xxhash.xxh3_64()
        for chunk in self._chunks():
            digest.update(chunk)
            file.write(chunk)
        mark = digest.hexdigest()
        file.write(mark.encode())
        file.flush()
        return mark

    def _chunks(self) -> Iterator[memoryview]:
        for data in self._offsets:
            if isinstance(data, bytes):
                yield memoryview(data)
                continue
            saved = np.asarray(self._log.read(data))
            if len(saved) != data.nbytes:
                raise FormatError("The recording is damaged: some of its saved arrays are missing.")
            for start in range(0, len(saved), _CHUNK_BYTES):
                yield saved[start : start + _CHUNK_BYTES].data


def mark_of(path: Path) -> bytes:
    return map_file(path)[-_MARK_BYTES:].tobytes()


def is_data_file(path: Path) -> bool:
    """Whether the file is as `DataFile.write` left it."""
    return xxhash.xxh3_64_hexdigest(map_file(path)[:-_MARK_BYTES].data).encode() == mark_of(path)


def data_name(replay: Path) -> str:
    return f"{replay.name}.bin"


def data_path(replay: Path) -> Path:
    """Where the data goes. `runtime.find_data` looks by the same rule."""
    name = data_name(replay)
    if prefix := os.environ.get("GPUDEBUG_DUMP_PREFIX"):
        return Path(prefix, name) if Path(prefix).is_dir() else Path(prefix + name)
    return replay.with_name(name)
