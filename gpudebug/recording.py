"""The object that users hold: a thin face on a trace."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis import logs, vitals
from gpudebug.analysis.memory import assertions, blocks, segments, usage
from gpudebug.analysis.tensors import nonfinite
from gpudebug.analysis.tensors.table import overflows_table, tensors_table
from gpudebug.capture.muting import muted
from gpudebug.capture.session import Session
from gpudebug.store import archive
from gpudebug.store.tensors.arrays import tensor_array
from gpudebug.store.trace import Trace
from gpudebug.units import format_count
from gpudebug.views.export import export
from gpudebug.views.report import report_html
from gpudebug.views.text import report_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gpudebug.replay.export import ReplayExport
    from gpudebug.widgets.app import View

PathLike = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")


class Recording:
    """Allocations, vitals, log records, calls and tensors on one clock.

    Get one from a magic's `-o NAME`, `record()`, `last()`, `recover()` or `load()`. While it is
    still running, each table shows what has happened so far.
    """

    def __init__(self, source: Trace | Session) -> None:
        self._source = source
        self._tables: dict[object, pd.DataFrame] = {}

    # Memory.

    def summary(self, by: str = "space") -> pd.DataFrame:
        """A row per memory space; per `"pool"`; or per `"device"`, over all its allocators."""
        return self._call(usage.summary, by)

    def by_line(self) -> pd.DataFrame:
        """A row per memory space and line. `peak_bytes` is what it held at the space's peak."""
        return self._call(usage.by_line)

    def churn(self) -> pd.DataFrame:
        """The lines whose blocks were freed within 10 ms, those with the most first."""
        return self._call(usage.churn)

    @property
    def events(self) -> pd.DataFrame:
        """A row per allocation, free and failed allocation."""
        return self._table(blocks.events_table)

    @property
    def blocks(self) -> pd.DataFrame:
        """A row per block's lifetime, by `block_id`."""
        return self._table(blocks.blocks_table)

    def stack(self, block_id: int) -> pd.DataFrame:
        """The Python stack that allocated a block, outermost frame first."""
        return self._call(blocks.block_stack, block_id)

    @property
    def segments(self) -> pd.DataFrame:
        """A row per segment that PyTorch's allocator held at the end."""
        return self._table(segments.segments_table)

    def assert_peak_below(self, limit: int | str, **space: str) -> None:
        """Fails with the lines behind the peak. `device=` and the like choose memory spaces."""
        __tracebackhide__ = True
        self._call(assertions.assert_peak_below, limit, **space)

    def assert_no_leaks(self, tolerance: int | str = 0, **space: str) -> None:
        """Fails with the lines whose blocks were allocated and not freed."""
        __tracebackhide__ = True
        self._call(assertions.assert_no_leaks, tolerance, **space)

    # Vitals, log records, calls and tensors.

    @property
    def vitals(self) -> pd.DataFrame:
        """A row per value that a vital took."""
        return self._table(vitals.vitals_table)

    @property
    def logs(self) -> pd.DataFrame:
        """A row per log record and Python warning."""
        return self._table(logs.logs_table)

    @property
    def calls(self) -> pd.DataFrame:
        """A row per traced call, by `call_id`, with its line of replay code."""
        from gpudebug.replay.table import calls_table

        return self._table(calls_table)

    @property
    def tensors(self) -> pd.DataFrame:
        """A row per input or output of a call, with its statistics."""
        return self._table(tensors_table)

    def tensor(self, label: int) -> NDArray[Any]:
        """The values of the row of `tensors` with this index label, in their logical layout."""
        return self._call(tensor_array, label)

    def first_nonfinite(self) -> "pd.Series[Any] | None":
        """The row of `tensors` where NaN or inf was first produced."""
        return self._call(nonfinite.first_nonfinite)

    @property
    def overflows(self) -> pd.DataFrame:
        """A row per overflow that an Ascend dump's Opdebug files report."""
        return self._table(overflows_table)

    # Views.

    def report(self) -> str:
        """The verdict, the peaks and the lines behind them, as text."""
        return self._call(report_text)

    def plot(self, **options: Any) -> "Figure":
        """The timeline. Options: `x`, `by`, `stream`, `thread`, `least_bytes`, `ax`, `device`..."""
        from gpudebug.views.plot import plot

        return self._call(plot, **options)

    def show(self) -> "View | None":
        """Displays the report and the widget. Outside a notebook, prints the report."""
        from gpudebug.widgets.app import show

        return self._call(show)

    @property
    def selection(self) -> pd.DataFrame:
        """The blocks that a click or a drag in this recording's widget listed."""
        from gpudebug.widgets.app import selection

        return self._call(selection)

    # Files.

    def save(self, path: PathLike) -> Path:
        """Writes the whole recording to one file, which `gpudebug.load` opens."""
        return self._call(archive.save, Path(path).expanduser())

    def export(self, path: PathLike, format: str | None = None) -> list[Path]:
        """Writes `rmm` (.csv), `perfetto` (.json), `html`, `npz`, `npy` or `dumpdata` (.dump)."""
        return self._call(export, Path(path).expanduser(), format)

    def export_replay(self, path: PathLike, **options: Any) -> "ReplayExport":
        """Writes the calls as a `.ipynb` or `.py`, with a data file beside it.

        Options: `verify`, `reduce`, `start_at`, `on_numpy`, `synchronize` and `timeout`.
        """
        from gpudebug.replay.export import export_replay

        return self._call(export_replay, Path(path), **options)

    def flush(self) -> None:
        """While recording: writes out the RMM log, and fetches what waits on the device."""
        if isinstance(self._source, Session):
            self._source.flush()

    def __repr__(self) -> str:
        trace = self._trace
        events = format_count(len(trace.events), "event")
        return f"<Recording of {trace.meta.get('title') or 'a process'}, {events}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.report())

    def _repr_html_(self) -> str:
        return self._call(report_html)

    @property
    def _trace(self) -> Trace:
        if isinstance(self._source, Session):
            if self._source.running:
                return self._source.snapshot()
            self._source = self._source.snapshot()
        return self._source

    def _call(
        self, function: Callable[Concatenate[Trace, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        __tracebackhide__ = True
        with muted():
            return function(self._trace, *args, **kwargs)

    def _table(self, build: Callable[[Trace], pd.DataFrame]) -> pd.DataFrame:
        """Kept, because `rec.events[rec.events.nbytes > 0]` asks twice."""
        if isinstance(self._source, Session) and self._source.running:
            return self._call(build)
        if build not in self._tables:
            self._tables[build] = self._call(build)
        with muted():
            return self._tables[build].copy(deep=False)
