"""The object that users hold: a thin face on a trace."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from gpudebug.analysis import usage
from gpudebug.capture.session import Session, muted
from gpudebug.plugins import resolve
from gpudebug.store.trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

PathLike = str | os.PathLike[str]


class Recording:
    """Allocations, vitals, log records, calls and tensors on one clock.

    Get one from a magic's `-o NAME`, `record()`, `last()`, `recover()` or `load()`. While it is
    still running, each table shows what has happened so far.
    """

    def __init__(self, source: Trace | Session) -> None:
        self._source = source

    @property
    def _trace(self) -> Trace:
        if isinstance(self._source, Session):
            if self._source.running:
                return self._source.snapshot()
            self._source = self._source.snapshot()
        return self._source

    def _call(self, function: str, *arguments: Any, **keywords: Any) -> Any:
        with muted():
            return resolve(function)(self._trace, *arguments, **keywords)

    def summary(self, by: str = "space") -> pd.DataFrame:
        """A row per memory space; per `"pool"`; or per `"device"`, over all its allocators."""
        with muted():
            return usage.summary(self._trace, by)

    @property
    def calls(self) -> pd.DataFrame:
        return self._call("replay.table:calls_table")

    @property
    def vitals(self) -> pd.DataFrame:
        return self._call("analysis.vitals:vitals_table")

    @property
    def logs(self) -> pd.DataFrame:
        return self._call("analysis.logs:logs_table")

    @property
    def tensors(self) -> pd.DataFrame:
        return self._call("analysis.tensors:tensors_table")

    @property
    def segments(self) -> pd.DataFrame:
        return self._call("analysis.segments:segments_table")

    @property
    def overflows(self) -> pd.DataFrame:
        return self._call("analysis.tensors:overflows_table")

    def tensor(self, label: int) -> "NDArray[Any]":
        return self._call("store.tensors.arrays:tensor_array", label)

    def first_nonfinite(self) -> "pd.Series[Any] | None":
        return self._call("analysis.nonfinite:first_nonfinite")

    def assert_peak_below(self, limit: int | str, **space: str) -> None:
        self._call("analysis.assertions:assert_peak_below", limit, **space)

    def assert_no_leaks(self, tolerance: int | str = 0, **space: str) -> None:
        self._call("analysis.assertions:assert_no_leaks", tolerance, **space)

    def plot(self, **options: Any) -> "Figure":
        return self._call("views.plot:plot", **options)

    def show(self) -> Any:
        return self._call("widgets.app:show")

    @property
    def selection(self) -> pd.DataFrame:
        return self._call("widgets.app:selection")

    def export_replay(self, path: PathLike, **options: Any) -> Any:
        return self._call("replay.export:export_replay", Path(path), **options)

    def by_line(self) -> pd.DataFrame:
        return self._call("analysis.usage:by_line")

    def churn(self) -> pd.DataFrame:
        return self._call("analysis.usage:churn")

    @property
    def events(self) -> pd.DataFrame:
        return self._call("analysis.blocks:events_table")

    @property
    def blocks(self) -> pd.DataFrame:
        return self._call("analysis.blocks:blocks_table")

    def stack(self, block_id: int) -> pd.DataFrame:
        return self._call("analysis.blocks:block_stack", block_id)

    def save(self, path: PathLike) -> Path:
        return self._call("store.archive:save", Path(path))

    def export(self, path: PathLike, format: str | None = None) -> list[Path]:
        return self._call("formats.registry:export", Path(path), format)

    def report(self) -> str:
        return self._call("views.text:report_text")

    def flush(self) -> None:
        if isinstance(self._source, Session):
            self._source.flush()
