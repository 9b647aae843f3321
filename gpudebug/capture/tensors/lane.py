"""The lane: CuPy calls that repeat on the default stream, which the taps check in C.

calls/_taps_src/lane*.c work out their launches and read their statistics. Python sees such a call
only if those show NaN, inf or integers that may have wrapped around.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import Buffer, MeasuredCall, Reading, Tensor
from gpudebug.analysis.tensors.statistics import Statistics
from gpudebug.capture.calls import _taps
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.capture.tensors import kernels
from gpudebug.capture.tensors.kernels import DeviceArray, Launch
from gpudebug.capture.tensors.log import TensorLog
from gpudebug.capture.tensors.workspace import DeviceValues, Workspace, flat_copy
from gpudebug.libraries.cupy.driver import CupyDriver
from gpudebug.store.tables.tensors import RATIONED

_NOT_KEPT, _KEPT, _FIRSTS_KEPT = range(3)
_new_launch = functools.partial(tuple.__new__, Launch)


class Lane:
    """The lane's side in Python. `make_call` turns what it has noted of a call into one."""

    def __init__(
        self, log: TensorLog, space: Workspace, device: int, make_call: Callable[..., MeasuredCall]
    ) -> None:
        self.has_work = self._has_claims = False
        self._log, self._space, self._device, self._make_call = log, space, device, make_call
        self._driver: Any = space.driver
        self._address = 0
        self._suspects: list[tuple[Any, ...]] = []

    @classmethod
    def open(
        cls,
        session: SessionWriter,
        log: TensorLog,
        device: str,
        make_call: Callable[..., MeasuredCall],
    ) -> Self | None:
        """None unless CuPy's arrays on this device are being measured, and may wait for a batch."""
        index = int(device.partition(":")[2] or -1)
        space = log.meter.workspace(CupyDriver, index)
        if space is None or session.options.stop_on_nan or not space.has_arena:
            return None
        with log.lock:
            log.flush()
            lane = cls(log, space, index, make_call)
            if log.meter.failed or not (memory := space.share_slot(lane, _taps.LANE_BYTES)):
                return None
            lane._address = memory[0]
            with space.driver.selected():
                space.clear(lane._address, _taps.LANE_BYTES)
            _taps.open_lane(lane, sys.modules["cupy"].ndarray, index, memory)
            log.take_deferred = lane._take_calls
            return lane

    def enter(self) -> int:
        """A ticket for the slots if the lane may launch now, and then `leave` must follow; or 0."""
        driver, log = self._driver, self._log
        log.lock.acquire()
        try:
            is_ready = not (log.meter.failed or driver.current_stream() or driver.is_capturing(0))
            if (
                is_ready
                and driver.get_device() == self._device
                and self._space.join_default_stream()
            ):
                self.has_work = True
                return self._space.ticket
        except Exception as error:
            log.meter.fail(error)
        log.lock.release()
        return 0

    def leave(self, launches: list[tuple[bool, np.dtype[Any], int, bytes]], is_due: bool) -> None:
        try:
            try:
                for keeps, *rest in launches:
                    self._driver.launch(
                        _new_launch((kernels.KEEP if keeps else kernels.MEASURE, *rest))
                    )
            except Exception as error:
                self._log.meter.fail(error)
            if is_due:
                self._log.flush()
        finally:
            self._log.lock.release()

    def fetch(self) -> None:
        used, claims = _taps.lane_bytes_used(), _taps.LANE_CLAIMS_BYTES
        downloaded = self._space.download(self._address, used)
        self._has_claims = bool(downloaded[:claims].any())
        self._suspects += _taps.settle_lane(downloaded, self._space.claim)
        self.has_work = False
        if used > claims:
            self._space.clear(self._address + claims, used - claims)

    def next_batch(self) -> None:
        if self._has_claims:
            self._has_claims = False
            with self._driver.selected():
                self._space.clear(self._address, _taps.LANE_CLAIMS_BYTES)

    def _take_calls(self) -> list[MeasuredCall]:
        suspects, self._suspects, calls = self._suspects, [], []
        for head, ended_ns, arguments, keywords, input_count, noted in suspects:
            tensors = [self._tensor(*each) for each in noted]
            inputs, outputs = tensors[:input_count], tensors[input_count:]
            for tensor, each in zip(tensors, noted, strict=True):
                if each[-1] == _FIRSTS_KEPT and isinstance(tensor.values, DeviceValues):
                    tensor.values.firsts_of = outputs[0].reading
            calls.append(self._make_call(head, arguments, keywords, inputs, outputs))
            calls[-1].ended_ns = ended_ns
        return calls

    def _tensor(
        self,
        buffer: Buffer,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        found: tuple[Any, ...] | None,
        position: int,
        whole: int,
        written: int,
        copy_address: int,
        kept: int,
    ) -> Tensor:
        values = None
        if kept != _NOT_KEPT:
            like = DeviceArray(0, dtype, shape if kept == _KEPT else (2,), ())
            values = DeviceValues(self._space, flat_copy(copy_address, like), self._space.batch)
        reading = Reading(Statistics._make(found) if found else None)
        form = dtype, shape, f"cuda:{self._device}"
        return Tensor(
            *form,
            buffer,
            None,
            values,
            bool(whole),
            bool(written),
            "" if found else RATIONED,
            reading,
            position,
        )
