"""Merges the interleaved chunks of many operators' dumps."""

import os
import struct
import threading
from pathlib import Path, PurePosixPath
from typing import Any, Self

from gpudebug.errors import FormatError, StorageError, UsageError
from gpudebug.formats.dumps.builder import DumpDataBuilder
from gpudebug.formats.dumps.container import Dump

# Ascend's DumpChunk up to its payload: fileName, bufLen, isLastChunk, offset, flag.
_DUMP_CHUNK = struct.Struct("<4096sIIqi")


class DumpAssembler:
    """Keeps a `DumpDataBuilder` per file name. Any thread may add chunks.

    Parameters
    ----------
    folder
        Merge each dump into a file below this folder, instead of in memory.

    Attributes
    ----------
    errors
        The message of each dump that failed, by file name.

    The assembler keeps no finished dump: `add` hands it over, and its name may be used again.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.errors: dict[str, str] = {}
        self._folder = None if folder is None else Path(folder).absolute()
        self._lock = threading.Lock()
        # None: it failed before its last chunk.
        self._builders: dict[str, DumpDataBuilder | None] = {}

    @property
    def pending(self) -> list[str]:
        """The file names whose last chunk has not come."""
        with self._lock:
            return [name for name, builder in self._builders.items() if builder]

    def add(
        self, file_name: str, chunk: Any, *, offset: int | None = None, last: bool = False
    ) -> Dump | None:
        """Adds a chunk, and returns the dump once it is complete, or else None.

        A dump that fails raises once, and the rest of its chunks are dropped.

        Parameters
        ----------
        file_name
            The name of the dump that the chunk belongs to.
        chunk, offset, last
            As for `DumpDataBuilder.add`.
        """
        with self._lock:
            if file_name not in self._builders:
                self._builders[file_name] = DumpDataBuilder(file_name, self._path(file_name))
            builder = self._builders[file_name]
        try:
            dump = builder.add(chunk, offset=offset, last=last) if builder else None
        except (FormatError, StorageError) as error:
            with self._lock:
                self.errors[file_name] = str(error)
                if last:
                    self._builders.pop(file_name, None)
                elif file_name in self._builders:
                    self._builders[file_name] = None
            raise
        if last:
            with self._lock:
                self._builders.pop(file_name, None)
        return dump

    def add_dump_chunk(self, dump_chunk: Any) -> Dump | None:
        """As `add`, for a chunk in the form in which Ascend's dump callback gets it.

        Parameters
        ----------
        dump_chunk
            The bytes of a `DumpChunk` or `acldumpChunk` struct, payload included.
        """
        view = memoryview(dump_chunk).cast("B")
        if len(view) < _DUMP_CHUNK.size:
            raise UsageError(f"A DumpChunk has {_DUMP_CHUNK.size} bytes or more, not {len(view)}.")
        name, length, last, offset, _ = _DUMP_CHUNK.unpack_from(view)
        file_name = os.fsdecode(name.partition(b"\0")[0])
        payload = view[_DUMP_CHUNK.size :][:length]
        if len(payload) < length:
            raise UsageError(
                f"A DumpChunk of {file_name} has bufLen {length:,} but {len(payload):,} bytes."
            )
        return self.add(file_name, payload, offset=offset, last=bool(last))

    def close(self) -> None:
        """Drops the dumps whose last chunk is missing, and raises if there are any."""
        if problems := self._drop_unfinished():
            more = [f"{len(problems) - 5:,} more are in `errors`."] if len(problems) > 5 else []
            raise FormatError("\n".join(problems[:5] + more))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._drop_unfinished()

    def _drop_unfinished(self) -> list[str]:
        with self._lock:
            builders, self._builders = self._builders, {}
        problems = {}
        for builder in filter(None, builders.values()):
            builder.discard()
            try:
                builder.result()
            except (FormatError, StorageError) as error:
                problems[builder.name] = str(error)
        self.errors.update(problems)
        return list(problems.values())

    def _path(self, file_name: str) -> Path | None:
        if self._folder is None:
            return None
        # The device sends absolute paths, which differ only in their folders from step to step.
        name = PurePosixPath(file_name)
        if name.is_relative_to(self._folder):
            name = name.relative_to(self._folder)
        parts = [part for part in name.parts if part.strip("/")]
        if not parts or ".." in parts or "\0" in file_name:
            raise UsageError(f"The dump name {file_name!r} is no file below {self._folder}.")
        return self._folder.joinpath(*parts)
