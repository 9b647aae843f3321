"""Measures each version of an array once: on the host at once, on a device in the background."""

import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import (
    HostValues,
    MeasuredCall,
    Reading,
    Role,
    Tensor,
    Values,
)
from gpudebug.capture.calls.borrowed import Unreadable, check_mapped
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors.borrowed_values import MAX_HOST_COPY_BYTES
from gpudebug.capture.tensors.driver import Driver
from gpudebug.capture.tensors.kernels import DeviceArray
from gpudebug.capture.tensors.workspace import DeviceValues, Workspace
from gpudebug.store.tables.tensors import RATIONED

MAX_READINGS = 64  # of one buffer
# Indexing a large array that a loop keeps changing would otherwise cost a pass over it each time.
RATIONED_BYTES = 2**20
RATIONED_PASSES = 4
SMALL_COPY_BYTES = 64 << 10  # of a call in a loop; larger ones would soon fill the arena
_PER_THREAD_STREAM = 2

CAPTURING = "not observed: its stream was capturing a graph"
NO_MEMORY = "not observed: the device had no memory left for statistics"
DEVICE_FAILED = "not observed: the device had failed"


class _Work(NamedTuple):
    """What to do on the devices before a call, or after the `call`."""

    unread: list[Tensor]
    to_copy: list[Tensor]
    written: list[Tensor]
    usual: tuple[int, int] | None  # set for a call that repeats
    call: MeasuredCall | None


class Meter:
    """Computes the statistics of tensors, and remembers them until an array is written again."""

    def __init__(self, session: SessionWriter) -> None:
        self._session = session
        self._workspaces: dict[Hashable, Workspace] = {}
        self.failed = False  # then no CUDA call is made

    def on_device(
        self,
        driver: Callable[[int], Driver],
        index: int,
        array: DeviceArray,
        borrowed: bool = False,
    ) -> tuple[Values | None, str]:
        """The array's values, or a note that says why there are none. May raise Unreadable."""
        if not array.size:
            return HostValues(np.empty(array.shape, array.dtype)), ""
        if not array.walkable:
            return None, "not measured: too many axes"
        if (driver, index) not in self._workspaces:
            self._workspaces[driver, index] = Workspace(driver(index))
        space = self._workspaces[driver, index]
        if borrowed and not self.failed:
            try:
                with space.driver.selected():
                    check_mapped(*array.span, space.driver.is_mapped)
            except RuntimeError as error:
                self.fail(error)
        return DeviceValues(space, array), ""

    def workspace(self, driver: Callable[[int], Driver], index: int) -> Workspace | None:
        space = self._workspaces.get((driver, index))
        return space if space and space.is_open and not self.failed else None

    def unreadable(self, error: Unreadable) -> str:
        """Tells the report of a tensor that could not be read, and returns the note for its row."""
        self._session.note(
            "unseen",
            f"An array was not checked for NaN or inf: it could not be read {error}. "
            "The `note` column of the recording's tensors marks each such array.",
        )
        return f"not measured: it could not be read {error}"

    def read_inputs(
        self, inputs: list[Tensor], indexing: bool = False, repeats: bool = False
    ) -> None:
        """Measures the inputs, and copies those that are about to be overwritten, if they fit.

        A call that `repeats` in a loop is not worth a wait, nor a copy of what has been copied.
        """
        unread = [tensor for tensor in inputs if self._is_unread(tensor, indexing)]
        doomed = [tensor for tensor in inputs if tensor.written and tensor.values]
        if unread or doomed or not repeats:
            self._work(inputs, _Work(unread, doomed, [], (0, 0) if repeats else None, None))
        room = MAX_HOST_COPY_BYTES
        for tensor in doomed:
            if (
                isinstance(tensor.values, HostValues)
                and tensor.nbytes <= room
                and not tensor.values.is_copy
            ):
                room -= tensor.nbytes
                try:
                    tensor.values = tensor.values.copy()
                except Unreadable as error:
                    self._give_up(tensor, error)

    def read_outputs(
        self, call: MeasuredCall, preserve: list[Tensor], wrote: bool, usual: tuple[int, int] | None
    ) -> None:
        """Measures the outputs. The device arrays in `preserve` are copied, if all of them fit.

        With the `usual` counts of NaN and inf in its result, large ones are copied only for more.
        """
        unread = [tensor for tensor in call.outputs if self._is_unread(tensor, False)]
        work = _Work(unread, preserve, call.outputs if wrote else [], usual, call)
        if unread or preserve or wrote or usual is None:
            self._work([*call.outputs, *preserve], work)

    def read_host(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.device == "host":
                self._is_unread(tensor, False)

    @property
    def busy(self) -> bool:
        return not self.failed and any(space.busy for space in self._workspaces.values())

    @property
    def half_full(self) -> bool:
        return any(space.half_full for space in self._workspaces.values())

    def fetch(self) -> bool:
        """Waits for the devices' statistics. False if that must wait for a graph capture to end."""
        try:
            for space in self._workspaces.values():
                if space.busy and not self.failed:
                    with space.driver.selected():
                        if space.driver.is_capturing(space.driver.current_stream()):
                            return False
                        space.fetch()
        except Exception as error:
            self.fail(error)
        return True

    def next_batch(self) -> None:
        try:
            for space in () if self.failed else self._workspaces.values():
                space.next_batch()
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.failed and self._workspaces:
            self.failed = self._session.cuda_has_failed = True
            cause = str(error).partition("\n")[0]
            self._session.note(
                "dropped", f"Tensor statistics on the GPU ended at an error: {cause}"
            )

    def close(self) -> None:
        """Frees our device memory, except after a failure or during a graph capture.

        Freeing could spoil the capture.
        """
        for space in self._workspaces.values():
            space.lane = None
            if space.is_open and not space.busy and not self.failed:
                with space.driver.selected():
                    if not space.driver.is_capturing(space.driver.current_stream()):
                        space.close()

    def _is_unread(self, tensor: Tensor, indexing: bool) -> bool:
        """Measures a tensor on the host at once. Returns whether one on a device needs a launch."""
        if tensor.values is None or tensor.reading.statistics:
            return False
        if tensor.version is not None:
            buffer, (stamp, layout) = tensor.buffer, tensor.version
            if buffer.stamp != stamp or len(buffer.readings) > MAX_READINGS:
                buffer.stamp, buffer.readings = stamp, {}
            if known := buffer.readings.get(layout):
                tensor.reading = known
                return False
            if indexing and tensor.nbytes > RATIONED_BYTES:
                buffer.indexings += 1
                if buffer.indexings > RATIONED_PASSES:
                    tensor.note, tensor.values = RATIONED, None
                    return False
            buffer.readings[layout] = tensor.reading
        if isinstance(tensor.values, HostValues):
            try:
                tensor.reading.statistics = tensor.values.statistics()
            except Unreadable as error:
                self._give_up(tensor, error)
            return False
        return True

    def _give_up(self, tensor: Tensor, error: Unreadable) -> None:
        tensor.buffer.readings.clear()
        tensor.note, tensor.values = self.unreadable(error), None

    def _work(self, tensors: list[Tensor], work: _Work) -> None:
        if not self._workspaces:
            return
        spaces = {t.values.workspace: None for t in tensors if type(t.values) is DeviceValues}
        for space in spaces:
            try:
                with space.driver.selected() if not self.failed else nullcontext():
                    stream, obstacle = self._prepare(space)
                    if not obstacle:
                        _submit(space, stream, work)
                        continue
            except Exception as error:
                self.fail(error)
                obstacle = DEVICE_FAILED
            for tensor, _ in _on(space, tensors):
                tensor.buffer.readings.clear()
                tensor.note, tensor.values, tensor.reading = obstacle, None, Reading()

    def _prepare(self, space: Workspace) -> tuple[int, str]:
        """Returns the current stream, and the reason if nothing may be launched on it."""
        if self.failed:
            return 0, DEVICE_FAILED
        stream = space.driver.current_stream()
        if space.driver.is_capturing(stream):
            self._session.note(
                "unseen", "Calls that went into a CUDA graph have no tensor statistics."
            )
            return stream, CAPTURING
        if not space.is_open:
            try:
                space.open()
            except MemoryError:
                self._session.note(
                    "dropped", "Some tensors have no statistics: the GPU had no room left."
                )
                return stream, NO_MEMORY
        return stream, ""


_Placed = list[tuple[Tensor, DeviceArray]]


def _on(space: Workspace, tensors: Iterable[Tensor]) -> _Placed:
    return [
        (tensor, values.array)
        for tensor in tensors
        if isinstance(values := tensor.values, DeviceValues) and values.workspace is space
    ]


def _submit(space: Workspace, stream: int, work: _Work) -> None:
    unread, to_copy = _on(space, work.unread), _on(space, work.to_copy)
    written = [tensor.buffer for tensor, _ in _on(space, work.written)]
    if not (unread or to_copy or written):
        return
    stream_key = (stream, threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
    for tensor, _ in unread + to_copy:
        space.follow_writer(tensor.buffer, stream, stream_key)
    for tensor, array in unread:
        space.measure(array, tensor.reading)
    if work.usual is not None:
        for tensor, _ in to_copy:
            if tensor.reading.copy and not tensor.reading.copy.expired:
                tensor.values = tensor.reading.copy
        to_copy = [pair for pair in to_copy if not pair[0].values.is_copy]  # type: ignore[union-attr]
    is_large = work.usual is not None and sum(x.nbytes for _, x in to_copy) > SMALL_COPY_BYTES
    is_in_slot = is_large and _keep_in_slot(space, stream_key, to_copy, work)
    if to_copy and not is_in_slot and space.has_room([array for _, array in to_copy]):
        for tensor, array in to_copy:
            tensor.values = tensor.reading.copy = space.snapshot(array, stream)
    space.mark(stream, stream_key, written)


def _keep_in_slot(space: Workspace, stream_key: Hashable, to_copy: _Placed, work: _Work) -> bool:
    """Returns whether the slot was to be had."""
    call, arrays, usual = work.call, [array for _, array in to_copy], work.usual or (0, 0)
    if call is None:
        if not space.take_ticket(stream_key):
            return False
        for tensor, array in to_copy if space.slot_fits(arrays) else ():
            tensor.values = space.keep_if_wrong(array, None, usual, whole=True)
        return True
    result = next((t for t in call.outputs if t.reading.record and t.dtype.kind not in "biu"), None)
    tickets = {getattr(tensor.values, "ticket", 0) for tensor in call.inputs}
    if result and space.ticket not in tickets - {0} and not space.take_ticket(stream_key):
        return False
    whole = space.slot_fits(arrays)
    has_firsts = call.role is Role.ELEMENTWISE and usual == (0, 0) and space.slot_fits([])
    for tensor, array in to_copy:
        source = array if whole else result and has_firsts and array.broadcast_to(result.shape)
        tensor.values = None
        if result and source:
            tensor.values = space.keep_if_wrong(source, result.reading, usual, whole)
    return True
