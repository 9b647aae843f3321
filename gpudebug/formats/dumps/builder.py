"""Merges one operator's dump from its chunks.

In any order of arrival, merging takes the dump's size in memory, or on disk nothing beyond a chunk.
"""

import bisect
import operator
import os
import threading
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from gpudebug.errors import FormatError, GpudebugError, StorageError, UsageError
from gpudebug.formats.dumps import container
from gpudebug.formats.dumps.container import LENGTH_BYTES, Contents, Dump, DumpTensor
from gpudebug.formats.dumps.sinks import FileSink, MemorySink


class DumpDataBuilder:
    """Takes one operator's dump in chunks, and yields its header and tensors at the last.

    Parameters
    ----------
    name
        What errors call the operator, such as its dump's file name.
    path
        Merge into this file and map the tensors from it, instead of holding them in memory.

    Errors name the operator. `FormatError` is for chunks that are missing, overlap or disagree with
    the header, and `StorageError` for a failed allocation or write.

    Any thread may add chunks. After an error the builder holds nothing, and repeats the error.
    As a context manager it drops an unfinished dump, and raises if nothing else is being raised.
    """

    def __init__(self, name: str = "", path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else Path(path)
        self.name = name or (self._path.name if self._path else "")
        self._lock = threading.Lock()
        self._sink: FileSink | MemorySink | None = None
        self._edges: list[int] = []  # start, end, start, end, ... of the stretches received
        self._header_end: int | None = None
        self._contents: Contents | None = None
        self._dump: Dump | None = None
        self._failure: tuple[type[GpudebugError], str] | None = None

    def add(self, chunk: Any, *, offset: int | None = None, last: bool = False) -> Dump | None:
        """Adds a chunk, and returns the dump once it is complete, or else None.

        Parameters
        ----------
        chunk
            Any contiguous buffer. It is copied.
        offset
            Where it goes; None or -1 appends. Chunks with offsets may come in any order.
        last
            Whether this chunk is the last to arrive.
        """
        data = self._as_bytes(chunk)
        start = -1 if offset is None else operator.index(offset)
        with self._lock:
            if self._failure:
                self._raise()
            if self._dump:
                raise UsageError(self._message("a chunk came after its last chunk"))
            try:
                self._take(data, self._end if start == -1 else start)
                if last:
                    self._finish()
            except ValueError as error:
                self._fail(FormatError, str(error))
            except (OSError, MemoryError, OverflowError) as error:
                self._fail(StorageError, self._no_room(error))
            except BaseException:  # the chunk counts as received, but may be half copied
                self._fail(FormatError, "it was interrupted while taking a chunk")
                raise
            if self._failure:
                self._raise()
            return self._dump

    def result(self) -> Dump:
        """The dump. Raises if it failed or its last chunk has not come."""
        with self._lock:
            if self._dump:
                return self._dump
            if self._failure:
                self._raise()
            raise FormatError(self._message(self._why_unfinished()))

    def discard(self) -> None:
        """Gives up an unfinished dump, with its memory or its partial file."""
        with self._lock:
            if not (self._dump or self._failure):
                self._fail(FormatError, self._why_unfinished())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.discard()
        if kind is None:
            self.result()

    @property
    def _end(self) -> int:
        return self._edges[-1] if self._edges else 0

    def _as_bytes(self, chunk: Any) -> NDArray[np.uint8]:
        if isinstance(chunk, np.ndarray) and not chunk.dtype.hasobject:
            return np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
        try:
            return np.frombuffer(chunk, np.uint8)
        except (TypeError, ValueError, BufferError):
            problem = f"a chunk must be bytes or a contiguous buffer, not {type(chunk).__name__}"
            raise UsageError(self._message(problem)) from None

    def _take(self, data: NDArray[np.uint8], start: int) -> None:
        if start < 0:
            raise ValueError(f"a chunk has offset {start}; only -1 (append) may be negative")
        if not len(data):
            return
        self._claim(start, start + len(data))
        self._check_not_too_long()
        if self._sink is None:
            self._sink = FileSink(self._path) if self._path else MemorySink()
        self._sink.write(start, data)
        if self._contents is None and self._edges[0] == 0:
            self._read_header(self._sink, self._edges[1])

    def _claim(self, start: int, end: int) -> None:
        edges = self._edges
        at = bisect.bisect_right(edges, start)
        if at % 2 or (at < len(edges) and edges[at] < end):
            raise ValueError(f"the chunk at bytes {start:,} to {end:,} overlaps an earlier one")
        joins_left = at > 0 and edges[at - 1] == start
        joins_right = at < len(edges) and edges[at] == end
        edges[at - joins_left : at + joins_right] = [start, end][joins_left : 2 - joins_right]

    def _read_header(self, sink: FileSink | MemorySink, available: int) -> None:
        if self._header_end is None and available >= LENGTH_BYTES:
            self._header_end = container.header_end(sink.read_start(LENGTH_BYTES))
        if self._header_end is not None and available >= self._header_end:
            encoded = sink.read_start(self._header_end)[LENGTH_BYTES:]
            self._contents = container.parse_header(encoded)
            self._check_not_too_long()
            sink.reserve(self._contents.end)

    def _check_not_too_long(self) -> None:
        if self._contents and self._end > self._contents.end:
            raise ValueError(
                f"it is too long: the sizes in its header add up to {self._contents.end:,} bytes, "
                f"and a chunk ends at {self._end:,}"
            )

    def _finish(self) -> None:
        if self._sink is None:
            raise ValueError("its last chunk came with no data before or in it")
        if self._edges != [0, self._end]:
            start, end = (0, self._edges[0]) if self._edges[0] else self._edges[1:3]
            raise ValueError(f"there is a gap: bytes {start:,} to {end:,} never came")
        container.check_header_fits(self._header_end or 0, self._end)
        assert self._contents is not None
        container.check_payloads_fit(self._contents, self._end)
        data = self._sink.finish(self._end)
        payloads = self._contents.payloads.items()
        tensors = [DumpTensor(io, slot, payload, data) for (io, slot), payload in payloads]
        self._dump, self._sink = Dump(self.name, self._contents.header, tensors), None

    def _why_unfinished(self) -> str:
        if not self._edges:
            return "it has no chunks"
        received = sum(self._edges[1::2]) - sum(self._edges[::2])
        expected = f" of {self._contents.end:,}" if self._contents else ""
        return f"its last chunk is missing, after {received:,}{expected} bytes"

    def _no_room(self, error: Exception) -> str:
        nbytes = self._contents.end if self._contents else self._end
        reason = getattr(error, "strerror", None) or "that is too large"
        if self._path:
            return f"cannot write {nbytes:,} bytes to {self._path}: {reason}"
        return f"cannot allocate {nbytes:,} bytes of memory ({reason}); merge it on disk instead"

    def _message(self, problem: str) -> str:
        op_name = self._contents.header.op_name if self._contents else ""
        names = [self.name, f"({op_name})"] if self.name and op_name not in self.name else []
        return f"Dump of {' '.join(names) or self.name or op_name or 'an operator'}: {problem}."

    def _fail(self, kind: type[GpudebugError], problem: str) -> None:
        # Kept as text: a stored exception would pin its frames, and the caller's chunk with them.
        self._failure = kind, self._message(problem)
        if self._sink:
            self._sink.discard()
        self._sink = None

    def _raise(self) -> NoReturn:
        assert self._failure is not None
        kind, message = self._failure
        raise kind(message)
