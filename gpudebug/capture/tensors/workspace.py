"""Our memory on one device, and the measurements that wait there to be fetched.

Waiting for each call would stall the GPU, so statistics are fetched in batches. By then the user's
arrays may be gone, so small ones are copied to an arena until the batch has been looked at.
"""

import ctypes
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.nonfinite.calls import CHUNK_ELEMENTS, Reading
from gpudebug.analysis.tensors.statistics import Statistics
from gpudebug.capture.tensors import kernels
from gpudebug.capture.tensors.driver import Driver
from gpudebug.capture.tensors.kernels import RECORD, DeviceArray

MAX_RECORDS = 4096
RECORDS_BYTES = MAX_RECORDS * RECORD.size
CHUNK_BYTES = CHUNK_ELEMENTS * 16  # also the size of the pinned buffer
TOTAL_BYTES = 32 * 2**20
_ALIGNMENT = 256


class Workspace:
    """Our buffers on one device: for statistics, and for copies of small arrays (the arena).

    Call its methods inside `driver.selected()`, and call `open` first.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.is_open = False
        self.batch = 0  # copies in the arena last as long as this does not change
        self._arena_bytes = self._arena_used = 0
        self._readings: list[tuple[Reading, int]] = []  # with the size of the array
        self._events: list[int] = []  # after each stretch of work that is not known to be done
        self._spare_events: list[int] = []
        self._writers: dict[Hashable, tuple[Hashable, int]] = {}  # buffer -> stream's key, event

    def open(self) -> None:
        """Raises MemoryError if the device has no room."""
        self._pinned = self.driver.allocate(CHUNK_BYTES, True)
        try:
            self._records, self._arena_bytes = self._allocate()
        except MemoryError:
            self.driver.free(self._pinned, True)
            raise
        self._chunk = self._records + RECORDS_BYTES
        self._arena = self._chunk + CHUNK_BYTES
        pinned = (ctypes.c_uint8 * CHUNK_BYTES).from_address(self._pinned)
        self._host: NDArray[np.uint8] = np.ctypeslib.as_array(pinned)
        self.is_open = True
        self._clear(MAX_RECORDS)

    @property
    def busy(self) -> bool:
        return bool(self._events or self._readings)

    @property
    def half_full(self) -> bool:
        return 2 * len(self._readings) > MAX_RECORDS or 2 * self._arena_used > self._arena_bytes

    def follow_writer(self, buffer: Hashable, stream: int, stream_key: Hashable) -> None:
        """Orders what comes next on this stream after the last write to the buffer."""
        writer = self._writers.get(buffer)
        if writer and writer[0] != stream_key:
            self.driver.wait_event(stream, writer[1])

    def measure(self, array: DeviceArray, reading: Reading) -> None:
        """Launches the measurement on the current stream.

        `reading` is filled in by a `fetch` that follows a `mark`.
        """
        if len(self._readings) == MAX_RECORDS:
            self.mark(self.driver.current_stream())
            self.fetch()
        record = self._records + len(self._readings) * RECORD.size
        launch = kernels.measure(array, record)
        self._readings.append((reading, array.size))
        self.driver.launch(launch)

    def has_room(self, arrays: list[DeviceArray]) -> bool:
        needed = sum(array.nbytes + _ALIGNMENT for array in arrays)
        return needed <= self._arena_bytes - self._arena_used

    def snapshot(self, array: DeviceArray, stream: int) -> "DeviceValues":
        """Copies the array to the arena, which must have room."""
        address, nbytes = self._arena + self._arena_used, array.nbytes
        self._arena_used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        if array.contiguous:
            self.driver.copy(address, array.address, nbytes, stream)
        else:
            self.driver.launch(kernels.gather(array, 0, array.size, address))
        flat = DeviceArray(address, array.dtype, (array.size,), (array.dtype.itemsize,))
        return DeviceValues(self, flat, self.batch)

    def mark(
        self, stream: int, stream_key: Hashable = None, written: Iterable[Hashable] = ()
    ) -> None:
        """Ends a stretch of work on a stream, which wrote to these buffers."""
        event = self._spare_events.pop() if self._spare_events else self.driver.create_event()
        self._events.append(event)
        self.driver.record_event(event, stream)
        for buffer in written:
            self._writers[buffer] = (stream_key, event)

    def fetch(self) -> None:
        for event in self._events:
            self.driver.synchronize_event(event)
        self._spare_events += self._events
        self._events, self._writers = [], {}
        if readings := self._readings:
            raw = self._download(self._records, len(readings) * RECORD.size)
            for (reading, size), record in zip(readings, RECORD.iter_unpack(raw.data), strict=True):
                reading.statistics = kernels.decode(record, size)
            self._readings = []
            self._clear(len(readings))

    def next_batch(self) -> None:
        self.batch += 1
        self._arena_used = 0

    def read(self, array: DeviceArray, start: int, stop: int) -> NDArray[Any]:
        """At most CHUNK_ELEMENTS elements, as a view of the pinned buffer."""
        itemsize, address = array.dtype.itemsize, self._chunk
        if array.contiguous:
            address = array.address + start * itemsize
        else:
            self.driver.launch(kernels.gather(array, start, stop, address))
        return self._download(address, (stop - start) * itemsize).view(array.dtype)

    def close(self) -> None:
        self.is_open = False
        for event in self._events + self._spare_events:
            self.driver.destroy_event(event)
        self.driver.free(self._records, False)
        self.driver.free(self._pinned, True)

    def _allocate(self) -> tuple[int, int]:
        least = RECORDS_BYTES + CHUNK_BYTES
        try:
            return self.driver.allocate(TOTAL_BYTES, False), TOTAL_BYTES - least
        except MemoryError:  # with no arena, each call is waited for
            return self.driver.allocate(least, False), 0

    def _download(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        stream = self.driver.current_stream()
        self.driver.copy(self._pinned, address, nbytes, stream)
        self.driver.synchronize_stream(stream)
        return self._host[:nbytes]

    def _clear(self, records: int) -> None:
        stream = self.driver.current_stream()
        self.driver.zero(self._records, records * RECORD.size, stream)
        self.driver.synchronize_stream(stream)


class DeviceValues:
    """Values on a device: a user's array during its call, or our copy during its batch."""

    __slots__ = ("array", "batch", "workspace")

    def __init__(self, workspace: Workspace, array: DeviceArray, batch: int | None = None) -> None:
        self.workspace = workspace
        self.array = array
        self.batch = batch

    @property
    def is_copy(self) -> bool:
        return self.batch is not None

    @property
    def expired(self) -> bool:
        return self.batch not in (None, self.workspace.batch)

    def chunks(self) -> Iterator[NDArray[Any]]:
        size = self.array.size
        for start in range(0, size, CHUNK_ELEMENTS):
            yield self._read(start, min(size, start + CHUNK_ELEMENTS))

    def at(self, index: int) -> Any:
        return self._read(index, index + 1)[0]

    def statistics(self) -> Statistics:
        workspace, reading = self.workspace, Reading()
        with workspace.driver.selected():
            workspace.measure(self.array, reading)
            workspace.mark(workspace.driver.current_stream())
            workspace.fetch()
        assert reading.statistics is not None
        return reading.statistics

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        with self.workspace.driver.selected():
            return self.workspace.read(self.array, start, stop)
