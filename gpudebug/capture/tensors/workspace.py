"""Our memory on one device, and the measurements that wait there to be fetched.

Waiting for each call would stall the GPU, so statistics are fetched in batches. By then the user's
arrays may be gone, so small ones are copied to an arena until the batch has been looked at. Large
ones in a loop share one slot at its end, which a kernel fills only for a call that went wrong.
"""

import ctypes
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.nonfinite.calls import CHUNK_ELEMENTS, Reading
from gpudebug.analysis.tensors.statistics import Statistics
from gpudebug.capture.tensors import kernels
from gpudebug.capture.tensors.driver import Driver
from gpudebug.capture.tensors.kernels import RECORD, DeviceArray

MAX_RECORDS = 4096
RECORDS_BYTES = (MAX_RECORDS + 2) * RECORD.size // 256 * 256 + 256  # the first holds the claim
CHUNK_BYTES = CHUNK_ELEMENTS * 16  # also the size of the pinned buffer
TOTAL_BYTES = 32 * 2**20
_ALIGNMENT = 256
_LEAST_FOR_SMALL_COPIES = 2 * 2**20
_DEFAULT_STREAM = 0  # it is never destroyed, so it needs no event until something must wait for it


class Lane(Protocol):
    """Launches of its own on the default stream, which are fetched with a workspace's."""

    has_work: bool

    def fetch(self) -> None: ...
    def next_batch(self) -> None: ...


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
        self._last_events: dict[Hashable, int] = {}  # by the key of their stream
        self._has_default_work = False
        self._slot_bytes = self._slot_used = self.ticket = self.claim = 0
        self._slot_stream: Hashable = None
        self._least_slot_bytes = 0
        self.lane: Lane | None = None
        self._spare_events: list[int] = []
        # By buffer, the key of the stream that last wrote it, and an event.
        self._writers: dict[Hashable, tuple[Hashable, int | None]] = {}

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
        self.clear(self._records, RECORDS_BYTES)

    @property
    def busy(self) -> bool:
        return bool(self._events or self._readings or self._has_default_work)

    @property
    def has_arena(self) -> bool:
        return bool(self._arena_bytes)

    @property
    def half_full(self) -> bool:
        room = self._arena_bytes - self._slot_bytes
        return 2 * len(self._readings) > MAX_RECORDS or 2 * self._arena_used > room

    def follow_writer(self, buffer: Hashable, stream: int, stream_key: Hashable) -> None:
        """Orders what comes next on this stream after the last write to the buffer."""
        writer = self._writers.get(buffer)
        if not writer and self.lane and self.lane.has_work:
            writer = (_DEFAULT_STREAM, 0), None
        if writer and writer[0] != stream_key:
            self.driver.wait_event(stream, writer[1] or self._record_event(_DEFAULT_STREAM))

    def measure(self, array: DeviceArray, reading: Reading) -> None:
        """Launches the measurement on the current stream.

        `reading` is filled in by a `fetch` that follows a `mark`.
        """
        if len(self._readings) == MAX_RECORDS:
            self.mark(self.driver.current_stream())
            self.fetch()
        reading.record = self._records + (len(self._readings) + 1) * RECORD.size
        launch = kernels.measure(array, reading.record)
        self._readings.append((reading, array.size))
        self.driver.launch(launch)

    def has_room(self, arrays: list[DeviceArray]) -> bool:
        needed = sum(array.nbytes + _ALIGNMENT for array in arrays)
        return needed <= self._arena_bytes - self._arena_used - self._slot_bytes

    def snapshot(self, array: DeviceArray, stream: int) -> "DeviceValues":
        """Copies the array to the arena, which must have room."""
        address, nbytes = self._arena + self._arena_used, array.nbytes
        self._arena_used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        if array.contiguous:
            self.driver.copy(address, array.address, nbytes, stream)
        else:
            self.driver.launch(kernels.gather(array, 0, array.size, address))
        return DeviceValues(self, flat_copy(address, array), self.batch)

    def take_ticket(self, stream_key: Hashable) -> int:
        """Gives the slot to the next call, or returns 0 if another stream has it in this batch."""
        if not self._arena_bytes or self._slot_stream not in (None, stream_key):
            return 0
        self._slot_stream, self._slot_used = stream_key, 0
        self.ticket += 1
        return self.ticket

    def share_slot(self, lane: Lane, lane_bytes: int) -> tuple[int, int, int, int] | None:
        """Sets memory aside for good, at the start of a batch.

        Returns the addresses of the lane's own bytes, of the slot and of its claim, and its size.
        """
        if self._arena_used or not self._arena_bytes:
            return None
        self.lane, own = lane, self._arena
        self._arena, self._arena_bytes = own + lane_bytes, self._arena_bytes - lane_bytes
        self._slot_bytes = self._least_slot_bytes = self._arena_bytes - _LEAST_FOR_SMALL_COPIES
        return own, self._arena + _LEAST_FOR_SMALL_COPIES, self._records, self._slot_bytes

    def join_default_stream(self) -> bool:
        """For the lane. It may launch there unless another stream has work in this batch."""
        if self._events or self._slot_stream not in (None, (_DEFAULT_STREAM, 0)):
            return False
        self._slot_stream, self._has_default_work = (_DEFAULT_STREAM, 0), True
        self.ticket += 1
        return True

    def slot_fits(self, arrays: list[DeviceArray]) -> bool:
        room = self._arena_bytes - max(self._arena_used, _LEAST_FOR_SMALL_COPIES)
        return self._slot_used + sum(array.nbytes + _ALIGNMENT for array in arrays) <= room

    def keep_if_wrong(
        self, array: DeviceArray, result: Reading | None, usual: tuple[int, int], whole: bool
    ) -> "DeviceValues":
        """Copies to the slot, if it is unclaimed and `result` has more NaN or inf than is usual.

        Without a `result` it copies in any case, and claims nothing.
        """
        nbytes = array.nbytes if whole else 2 * array.dtype.itemsize
        self._slot_used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        self._slot_bytes = max(self._slot_bytes, self._slot_used)
        address = self._arena + self._arena_bytes - self._slot_used
        guard = (result.record if result else 0, self.ticket, *usual)
        self.driver.launch(kernels.keep(array, address, self._records, guard, not whole))
        values = DeviceValues(self, flat_copy(address, array), self.batch)
        values.ticket, values.firsts_of = self.ticket, None if whole else result
        return values

    def mark(
        self, stream: int, stream_key: Hashable = None, written: Iterable[Hashable] = ()
    ) -> None:
        """Ends a stretch of work on a stream, which wrote to these buffers."""
        event = None
        if stream == _DEFAULT_STREAM:
            self._has_default_work = True
        else:
            event = self._last_events[stream_key or stream] = self._record_event(stream)
        for buffer in written:
            self._writers[buffer] = (stream_key, event)

    def fetch(self) -> None:
        for event in self._last_events.values():
            self.driver.synchronize_event(event)
        is_on_default = self._readings and self.driver.current_stream() == _DEFAULT_STREAM
        if self._has_default_work and not is_on_default:  # or the download waits for it
            self.driver.synchronize_stream(_DEFAULT_STREAM)
        self._spare_events += self._events
        self._events, self._last_events, self._writers = [], {}, {}
        self._has_default_work = False
        has_lane_work = self.lane is not None and self.lane.has_work
        if (readings := self._readings) or has_lane_work:
            raw = self.download(self._records, (len(readings) + 1) * RECORD.size)
            (self.claim, *_), *records = RECORD.iter_unpack(raw.data)
            for (reading, size), record in zip(readings, records, strict=True):
                reading.statistics, reading.record = kernels.decode(record, size), 0
            self._readings = []
            if readings:
                self.clear(self._records + RECORD.size, len(readings) * RECORD.size)
        if self.lane and has_lane_work:
            self.lane.fetch()

    def next_batch(self) -> None:
        self.batch += 1
        self._arena_used, self._slot_bytes = 0, self._least_slot_bytes
        self._slot_stream = None
        if self.lane:
            self.lane.next_batch()
        if self.claim:
            self.claim = 0
            with self.driver.selected():
                self.clear(self._records, RECORD.size)

    def read(self, array: DeviceArray, start: int, stop: int) -> NDArray[Any]:
        """At most CHUNK_ELEMENTS elements, as a view of the pinned buffer."""
        itemsize, address = array.dtype.itemsize, self._chunk
        if array.contiguous:
            address = array.address + start * itemsize
        else:
            self.driver.launch(kernels.gather(array, start, stop, address))
        return self.download(address, (stop - start) * itemsize).view(array.dtype)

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

    def download(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        stream = self.driver.current_stream()
        self.driver.copy(self._pinned, address, nbytes, stream)
        self.driver.synchronize_stream(stream)
        return self._host[:nbytes]

    def _record_event(self, stream: int) -> int:
        event = self._spare_events.pop() if self._spare_events else self.driver.create_event()
        self._events.append(event)
        self.driver.record_event(event, stream)
        return event

    def clear(self, address: int, nbytes: int) -> None:
        stream = self.driver.current_stream()
        self.driver.zero(address, nbytes, stream)
        self.driver.synchronize_stream(stream)  # the next launch may be on another


def flat_copy(address: int, like: DeviceArray) -> DeviceArray:
    return DeviceArray(address, like.dtype, (like.size,), (like.dtype.itemsize,))


class DeviceValues:
    """Values on a device: a user's array during its call, or our copy during its batch."""

    __slots__ = ("array", "batch", "firsts_of", "ticket", "workspace")

    def __init__(self, workspace: Workspace, array: DeviceArray, batch: int | None = None) -> None:
        self.workspace = workspace
        self.array = array
        self.batch = batch
        self.ticket = 0  # for a copy in the slot, which is there only if this has claimed it
        self.firsts_of: Reading | None = None  # the result at whose first NaN and inf it was copied

    @property
    def is_copy(self) -> bool:
        return self.batch is not None

    @property
    def expired(self) -> bool:
        return self.batch not in (None, self.workspace.batch)

    def once_fetched(self) -> "DeviceValues | dict[int, Any] | None":
        """What was really copied: all, nothing, or the elements at some indices of the result."""
        if self.ticket and self.ticket != self.workspace.claim:
            return None
        found = self.firsts_of and self.firsts_of.statistics
        if not found:
            return self
        values = self._read(0, 2).copy()
        return {found.first_nan: values[0], found.first_inf: values[1]}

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
