"""Follows the vitals as they change, for a live panel. It writes nothing to disk."""

import copy
import dataclasses
import threading
import time
from collections.abc import Callable

from gpudebug.analysis.timeline.sparklines import Board
from gpudebug.capture.muting import muted
from gpudebug.capture.vitals import registry as vitals
from gpudebug.capture.vitals.gauges import CPU_SHARE, INTERVAL_S, MAX_INTERVAL_S, Sampler
from gpudebug.heap import nvml
from gpudebug.log import get_logger


class Monitor:
    """Vitals are on from its creation until `stop`. Under a recording, that does the sampling."""

    def __init__(self, sample: bool) -> None:
        self._origin_ns = time.monotonic_ns()
        self._board = Board()
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._sampler = Sampler() if sample else None
        nvml.identify()
        vitals.notice_cuda(ask_driver=True)
        for vital in vitals.current():
            self._hear(vital)
        for series in self._board.series.values():
            series.buckets.clear()  # still current, but not part of this run's curve
            series.is_older = (series.name, series.attr) != vitals.CUDA_USED[:2]
        vitals.subscribe(self._hear)
        self.sample()

    def sample(self) -> None:
        if self._sampler:
            self._sampler.sample()

    def board(self) -> Board:
        """A copy, so that drawing it holds up nobody's `set_vital`."""
        with self._lock:
            if not self._stopping.is_set():
                self._board.advance(time.monotonic_ns() - self._origin_ns)
            board = copy.copy(self._board)
            board.series = {
                key: dataclasses.replace(series, buckets=series.buckets.copy())
                for key, series in board.series.copy().items()
            }
        return board

    def follow(self, show: Callable[[Board], None]) -> None:
        """Calls `show` from a thread of its own, about twice a second, until `stop`."""
        self._thread = threading.Thread(
            target=self._run, args=(show,), name="gpudebug-vitals", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        vitals.unsubscribe(self._hear)
        self._stopping.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _hear(self, vital: vitals.Vital) -> None:
        with self._lock:
            self._board.add(time.monotonic_ns() - self._origin_ns, *vital)

    def _run(self, show: Callable[[Board], None]) -> None:
        pause_s = INTERVAL_S
        try:
            while not self._stopping.wait(pause_s):
                with muted():
                    if self._sampler:
                        self._sampler.sample_if_due()
                    began = time.thread_time()
                    show(self.board())
                affordable_s = (time.thread_time() - began) / CPU_SHARE
                pause_s = min(max(INTERVAL_S, affordable_s), MAX_INTERVAL_S)
        except Exception:
            get_logger("VITALS").exception("The live vitals have stopped. Run the magic again.")
