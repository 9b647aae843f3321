"""Measures each version of an array once: on the host at once, on a device in the background."""

import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext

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
_PER_THREAD_STREAM = 2

CAPTURING = "not observed: its stream was capturing a graph"
NO_MEMORY = "not observed: the device had no memory left for statistics"
DEVICE_FAILED = "not observed: the device had failed"


class Meter:
    """Computes the statistics of tensors, and remembers them until an array is written again."""

    def __init__(self, session: SessionWriter) -> None:
        self._session = session
        self._era = 0  # readings from an earlier one are not trusted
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

    def unreadable(self, error: Unreadable) -> str:
        """Tells the report of a tensor that could not be read, and returns the note for its row."""
        self._session.note(
            "unseen",
            f"An array was not checked for NaN or inf: it could not be read {error}. "
            "The `note` column of the recording's tensors marks each such array.",
        )
        return f"not measured: it could not be read {error}"

    def read_inputs(self, inputs: list[Tensor], preserve: bool, indexing: bool) -> None:
        """Measures the inputs.

        With `preserve`, small ones that are about to be overwritten are copied.
        """
        unread = [tensor for tensor in inputs if self._is_unread(tensor, indexing)]
        doomed = [tensor for tensor in inputs if tensor.written] if preserve else []
        self._work(inputs, unread, doomed, [])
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

    def read_outputs(self, outputs: list[Tensor], preserve: list[Tensor], wrote: bool) -> None:
        """Measures the outputs.

        The device arrays in `preserve` are copied, if there is room for them all.
        """
        unread = [tensor for tensor in outputs if self._is_unread(tensor, False)]
        self._work([*outputs, *preserve], unread, preserve, outputs if wrote else [])

    def read_host(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.device == "host":
                self._is_unread(tensor, False)

    def read_host_outputs(self, call: MeasuredCall) -> None:
        if call.role is not Role.ALLOCATE:
            self.read_host(call.outputs)

    def forget(self) -> None:
        self._era += 1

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
        for space in self._workspaces.values():
            space.next_batch()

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
            if buffer.stamp != (stamp, self._era) or len(buffer.readings) > MAX_READINGS:
                buffer.stamp, buffer.readings = (stamp, self._era), {}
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

    def _work(
        self, tensors: list[Tensor], unread: list[Tensor], copy: list[Tensor], written: list[Tensor]
    ) -> None:
        if not self._workspaces:
            return
        spaces = {t.values.workspace: None for t in tensors if isinstance(t.values, DeviceValues)}
        for space in spaces:
            try:
                with space.driver.selected() if not self.failed else nullcontext():
                    stream, obstacle = self._prepare(space)
                    if not obstacle:
                        _submit(
                            space, stream, *(_on(space, group) for group in (unread, copy, written))
                        )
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


def _submit(
    space: Workspace, stream: int, unread: _Placed, copy: _Placed, written: _Placed
) -> None:
    if not (unread or copy or written):
        return
    stream_key = (stream, threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
    for tensor, _ in unread + copy:
        space.follow_writer(tensor.buffer, stream, stream_key)
    for tensor, array in unread:
        space.measure(array, tensor.reading)
    if space.has_room([array for _, array in copy]):
        for tensor, array in copy:
            tensor.values = space.snapshot(array, stream)
    space.mark(stream, stream_key, [tensor.buffer for tensor, _ in written])
