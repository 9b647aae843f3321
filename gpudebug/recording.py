"""The `Recording` that users hold. Its docstrings are what `help()` shows them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis import logs, vitals
from gpudebug.analysis.memory import assertions, blocks, segments, usage
from gpudebug.analysis.roles.split import by_role
from gpudebug.analysis.tensors import nonfinite
from gpudebug.analysis.tensors.table import overflows_table, tensors_table
from gpudebug.analysis.training.steps import BadStep, kept_step, steps_table
from gpudebug.analysis.transfers.table import transfers_table
from gpudebug.capture.muting import muted
from gpudebug.capture.session import Session
from gpudebug.keywords import checked_keywords
from gpudebug.store import archive
from gpudebug.store.inputs import code_files, sparing
from gpudebug.store.tensors.arrays import tensor_array
from gpudebug.store.trace import Trace
from gpudebug.units import format_count
from gpudebug.views.export import export
from gpudebug.views.findings import findings_table
from gpudebug.views.report import report_html
from gpudebug.views.text import report_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from gpudebug.replay.export import ReplayExport
    from gpudebug.widgets.app import View

PathLike = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")


class Recording:
    """Allocations, vitals, log records, calls and tensors on one clock.

    Get one from a magic's `-o NAME`, `record()`, `last()`, `recover()` or `load()`. Start with
    `report()`, or with `findings`, which is the same as a table. The tables are pandas DataFrames,
    and `help(Recording)` lists their columns. Times are nanoseconds from the recording's start.
    While it is still running, each table shows what has happened so far.
    """

    def __init__(self, source: Trace | Session) -> None:
        self._source = source
        self._tables: dict[object, pd.DataFrame] = {}

    @property
    def findings(self) -> pd.DataFrame:
        """A row per thing that the report says, most important first.

        A healthy run has only notes. Where a column does not apply, it holds "" or NA.

        Columns
        -------
        severity
            "error", "warning" or "note".
        kind
            What it is about, such as "nan", "out_of_memory", "growth", "crash" or "not_checked".
        message, next_step
            The report's whole text for it, and what to do about it.
        filename, lineno
            The line of yours that it is about.
        op, call_id
            The call that it is about, as in `calls` and `tensors`.
        step
            The training step, as in `steps`, or a dump's iteration.
        """
        return self._table(findings_table)

    # Memory.

    def summary(self, by: str = "space") -> pd.DataFrame:
        """The peak and the totals of each memory space.

        `start_bytes` is the allocator's own count for CuPy's pools and for PyTorch on a GPU.
        Elsewhere it is the total of the older blocks that the code freed, which leaves out a NumPy
        array that is resized in place. On the CPU, code that uses PyTorch also counts the tensors
        of your variables, models and optimizers. Any other older tensor has malloc's size for it,
        which is up to a page too large, or 0 in a "built-in" pool.

        CuPy's pools are "default", "custom 1" and so on, "async" and "unpooled". PyTorch's on the
        CPU are "default" ("built-in" where it does not use malloc, as on Arm), "shared" for
        `share_memory_()` and a DataLoader's batches, and "mapped" for weights in a mapped file.

        Parameters
        ----------
        by
            A row per "space"; per "pool", which adds that column; or per "device", which takes
            its allocators together and has no column for them.

        Columns
        -------
        worker, device, allocator, memory
            The memory space, such as "", "cuda:0", "cupy" and "device".
        start_bytes, peak_bytes, end_bytes
            What was live at the start, at the highest point and at the end.
        allocations, frees, failures
            Counts of events.
        peak_seq
            The event that reached the peak, or -1 if the peak was at the start.
        reserved_bytes, peak_reserved_bytes
            What the pools held from the driver, at the end and at most.
        unattributed_bytes
            The pools' own count minus `end_bytes`. It is 0 unless something went unseen.
        """
        return self._call(usage.summary, by)

    def by_line(self) -> pd.DataFrame:
        """A row per memory space and line, with each space's largest lines first.

        A stack with none of your own code counts under its innermost line. Memory from before the
        recording has no row, unless a PyTorch snapshot knows its line.

        Columns
        -------
        worker, device, allocator, memory
            The memory space, such as "", "cuda:0", "cupy" and "device".
        filename, lineno, function, source
            The innermost line of your own code. A cell's filename is like "In[3]".
        allocations, total_bytes
            All that the line allocated.
        peak_bytes, end_bytes
            How much of that was live at the space's peak, and at the end.
        """
        return self._call(usage.by_line)

    def by_role(self) -> pd.DataFrame:
        """PyTorch's memory: a row per memory space, role and module, each role's largest first.

        With what was there before the recording, a space's rows add up to its peak and its end.
        Compiled code counts under its model as a whole. A snapshot file has only stacks, so its
        roles are inferred from those, and its layers are named by their lines.

        Columns
        -------
        worker, device, allocator, memory
            The memory space, such as "", "cuda:0", "torch" and "device".
        role
            "parameters" (with buffers), "gradients", "optimizer", "activations" or "other".
            Activations include the temporaries of a backward pass, which have no module. Those
            of the optimizer's step are "other".
        module
            As in `named_modules()`, without its children's memory; "" if it is no module's.
            Where several models share names, each begins with its model's variable.
        peak_bytes, end_bytes
            How much was live at the space's peak, and at the end.
        """
        self.flush()
        return self._call(by_role)

    def churn(self) -> pd.DataFrame:
        """The lines whose blocks were freed within 10 ms, those with the most first.

        Columns
        -------
        worker, device, allocator, memory
            The memory space, such as "", "cuda:0", "cupy" and "device".
        filename, lineno, source
            The line that allocated the memory. A cell's filename is like "In[3]".
        allocations
            How many blocks the line allocated in all.
        short_lived, short_lived_bytes, mean_lifetime_ns
            The number, total size and mean lifetime of those freed within 10 ms.
        """
        return self._call(usage.churn)

    @property
    def events(self) -> pd.DataFrame:
        """A row per allocation, free and failed allocation, in order.

        CuPy rounds `nbytes` up to a multiple of 512, or for pinned memory to a power of two, and
        allocates nothing for an empty array. Its frees have the stream of their allocation. For
        other allocators, and for failures, `nbytes` is what was asked for.

        JAX's events are sampled. Each has the time of its sample and no thread, and its `address`
        is a key and not a pointer.

        Once a long run has been folded, this table and `blocks` have only the blocks that were
        kept, and `seq` and `block_id` count those.

        Columns
        -------
        seq, time_ns
            The event's number, and its time.
        action
            "allocate", "free" or "failure".
        address, nbytes, requested_bytes
            Where the block is, what the allocator set aside, and what was asked for.
        block_id, call_id
            The row of `blocks`, and the traced call that was running.
        worker, device, allocator, memory
            The memory space, such as "", "cuda:0", "cupy" and "device".
        pool, stream, thread, task
            The pool, the CUDA stream's handle, the native thread id, and the prefix of the Dask
            task's key, as on Dask's dashboard.
        filename, lineno, source
            The line that allocated the memory. A cell's filename is like "In[3]".
        """
        return self._table(blocks.events_table)

    @property
    def blocks(self) -> pd.DataFrame:
        """A row per block of memory, from its allocation to its free, indexed by `block_id`.

        See also `events`, which says how each library's blocks are counted.

        Columns
        -------
        block_id
            What `stack` takes.
        address, nbytes, requested_bytes
            Where the block is, what the allocator set aside, and what was asked for.
        alloc_seq, free_seq, alloc_time_ns, free_time_ns, lifetime_ns
            The events and times of its allocation and free; NA outside the recording.
        live
            Whether it was still allocated at the end.
        call_id, stack_id
            The traced call and the Python stack that allocated it.
        worker, device, allocator, memory
            The memory space, such as "", "cuda:0", "cupy" and "device".
        pool, stream, thread, task
            The pool, the CUDA stream, the thread and the Dask task.
        filename, lineno, source
            The line that allocated the memory. A cell's filename is like "In[3]".
        """
        return self._table(blocks.blocks_table)

    def stack(self, block_id: int) -> pd.DataFrame:
        """The Python stack that allocated a block: its innermost 256 frames, outermost first.

        Parameters
        ----------
        block_id
            A value of that column of `blocks` or `events`.

        Columns
        -------
        filename, lineno, function, source
            Where the frame was.
        user
            Whether that is your own code, and not a library's.
        """
        return self._call(blocks.block_stack, block_id)

    @property
    def segments(self) -> pd.DataFrame:
        """A row per segment that PyTorch's allocator held at the end.

        The blocks' extents are worked out from the rounding of PyTorch's default CUDA settings. Up
        to 1 MiB of a large block's padding shows as free once the next block has been freed. So
        does the padding of `roundup_power2_divisions`, `max_split_size_mb` or another accelerator.

        Columns
        -------
        worker, device, allocator, memory
            The memory space, such as "", "cuda:0", "cupy" and "device".
        pool_id, address, total_bytes, stream, expandable
            The segment. Mapped pages of an expandable one that touch count as one segment.
        used_bytes, free_bytes, largest_free_bytes
            The bytes in blocks, the bytes between them, and the largest gap.
        blocks
            How many blocks are live in it.
        filename, lineno, source
            The line that allocated its largest block.
        """
        return self._table(segments.segments_table)

    @checked_keywords
    def assert_peak_below(
        self,
        limit: int | str,
        *,
        worker: str | None = None,
        device: str | None = None,
        allocator: str | None = None,
        memory: str | None = None,
    ) -> None:
        """Raises AssertionError, with the lines behind the peak, unless it is below `limit`.

        Each device is checked, with its allocators together unless `allocator` names one.
        Without `allocator`, memory that is not traced counts too. An untraced peak is missed on a
        GPU. On the host it is missed if it is about as small as the traced peak, or if it is
        brief and lower than an earlier peak of the process. See also `assert_no_leaks`.

        Parameters
        ----------
        limit
            A number of bytes, or text such as "2GiB".
        worker, device, allocator, memory
            Only memory spaces with these values, as `summary()` lists them.
        """
        __tracebackhide__ = True
        space = _given(worker=worker, device=device, allocator=allocator, memory=memory)
        self.flush()
        self._call(assertions.assert_peak_below, limit, **space)

    @checked_keywords
    def assert_no_leaks(
        self,
        tolerance: int | str = 0,
        *,
        worker: str | None = None,
        device: str | None = None,
        allocator: str | None = None,
        memory: str | None = None,
    ) -> None:
        """Raises AssertionError, with their lines, if blocks were allocated and not freed.

        Without `allocator`, memory that is not traced and grew counts too. That figure is net, so
        untraced memory that the code frees hides as much growth. Other tools' files and older
        recordings lack the figure, so only what was traced is checked, with a warning. The same
        goes for an active Dask client whose workers were not recorded.

        Parameters
        ----------
        tolerance
            How much may stay: a number of bytes, or text such as "1MiB".
        worker, device, allocator, memory
            Only memory spaces with these values, as `summary()` lists them.
        """
        __tracebackhide__ = True
        space = _given(worker=worker, device=device, allocator=allocator, memory=memory)
        self.flush()
        self._call(assertions.assert_no_leaks, tolerance, **space)

    @property
    def transfers(self) -> pd.DataFrame:
        """A row per line and kind of copy or wait, those that blocked longest first.

        gpudebug's own transfers are never counted. A copy that does not wait, such as that of
        `cupy.asarray`, blocks only briefly: the time to stage it in pinned memory is left out.

        Columns
        -------
        worker
            The Dask worker or the rank, if any.
        filename, lineno, source
            The innermost line of your own code. A cell's filename is like "In[3]".
        kind
            "to_host" or "to_device" for copies, or "wait" for the GPU to finish its work.
        count, nbytes
            How many there were, and the bytes that they copied.
        wait_ns
            How long they blocked the host. A copy's own wait is in the copy's row.
        """
        return self._table(transfers_table)

    # Vitals, log records, calls and tensors.

    @property
    def vitals(self) -> pd.DataFrame:
        """A row per value that a vital took, in order of time.

        The sampler's vitals are:

        - for "cuda:0" and each other GPU, from NVML: utilization_percent, memory_used_bytes,
          memory_total_bytes, temperature_c, power_w and throttle_reasons, where it has them;
        - for the same, from CuPy's and PyTorch's pools: pool_used_bytes and pool_reserved_bytes;
        - for "process": rss_bytes, and cpu_percent, where 100 is one core;
        - for "host": utilization_percent, memory_used_bytes and memory_total_bytes.

        Columns
        -------
        time_ns, worker
            When it was set, and on which Dask worker, if any.
        name, attr
            The vital.
        value, number
            The value as it was set, and as a float, which is NaN if it is no number.
        sampled
            True if gpudebug sampled it, and False if the code set it.
        """
        return self._table(vitals.vitals_table)

    @property
    def logs(self) -> pd.DataFrame:
        """A row per log record and Python warning.

        Columns
        -------
        time_ns, worker, pid, thread
            When it was logged, and by which Dask worker, process and thread.
        level, submodule, message
            The record. Python's warnings have the submodule "PYTHON".
        filename, lineno, function
            Where it was logged.
        """
        return self._table(logs.logs_table)

    @property
    def calls(self) -> pd.DataFrame:
        """A row per traced call, indexed by `call_id`. It needs `%%trace_api` or `api=True`.

        Columns
        -------
        call_id, op, code
            The call's number, its name, such as "numpy.exp", and its line in a replay.
        filename, lineno, source, thread
            Where it was made.
        shapes, dtypes
            Those of its arrays, as "inputs -> outputs".
        time_ns, duration_ns
            Time on the host; a kernel may run for longer. No duration: it never returned.
        allocated_bytes
            All that it allocated, freed or not.
        exception
            The type and message, if it raised.
        snapshot
            Why a replay does not run it, if it does not.
        """
        from gpudebug.replay.table import calls_table

        return self._table(calls_table)

    @property
    def tensors(self) -> pd.DataFrame:
        """A row per input or output of a call, from `%%trace_tensors`, `tensors=True` or a dump.

        Columns
        -------
        op, call_id, time_ns, module, rank
            The call, its PyTorch module or its full name in a dump, and a dump's rank.
            A PyTorch call has a negative `call_id`, and no row in `calls`.
        io, slot
            "input" or "output", and which of them, from 0.
        step
            A dump's iteration. In a traced run, how often this call ran before on its line.
        filename, lineno, source
            Where the call was made.
        dtype, shape, device, nbytes, layout
            The tensor. `layout` is a dump's device format, or "" for row-major.
        min, max, mean, l2_norm
            Statistics of the finite values; for complex numbers, of their magnitudes.
        nan_count, posinf_count, neginf_count, zero_count
            How many values are NaN, inf, -inf and zero.
        kept
            Whether `tensor` can give its values.
        file, note
            The dump file, and why a tensor was not measured or converted.
        """
        return self._table(tensors_table)

    def tensor(self, label: int) -> NDArray[Any]:
        """The values of a kept tensor, as a NumPy array in their logical layout.

        Parameters
        ----------
        label
            The index label of a row of `tensors` whose `kept` is true.
        """
        return self._call(tensor_array, label)

    def first_nonfinite(self) -> "pd.Series[Any] | None":
        """Where NaN or inf was first produced, or else where it came in with an input.

        Returns
        -------
        pandas.Series or None
            The row of `tensors`, named by its label, with `first_index`, the `input_values` at
            that index, and an `explanation` in words. None if neither was found.
        """
        return self._call(nonfinite.first_nonfinite)

    @property
    def overflows(self) -> pd.DataFrame:
        """A row per overflow that an Ascend dump's Opdebug files report.

        Columns
        -------
        file, slot, rank, step
            Where the record was read from.
        unit, stream_id, task_id, status
            The unit that overflowed, such as "AI Core", its task, and its status bits.
        module
            The dumped operator with that stream and task, if there is one.
        record
            The whole decoded record, as a dictionary.
        """
        return self._table(overflows_table)

    # Training.

    @property
    def steps(self) -> pd.DataFrame:
        """A row per training step and measured tensor, from `%%trace_training` or `training=True`.

        A long run is thinned to each stretch's highest values and spikes, at their own steps.

        Columns
        -------
        step, time_ns, worker
            The step, counted from 0, when it was read, and the rank in a distributed run.
        name
            As in `named_modules()` or `named_parameters()`, or "loss".
        kind
            "loss", a module's "output", or a parameter's "gradient" or "weight". Gradients are
            unscaled and not yet clipped. Weights are as the step's update left them.
        value
            The loss, or the tensor's L2 norm. It is NaN or inf if the tensor held one.
        rms, abs_max
            The root mean square, and the largest magnitude where that was measured.
        skipped
            Whether the step made no update, as when a GradScaler found an overflow.
        """
        return self._table(steps_table)

    @property
    def bad_step(self) -> BadStep | None:
        """The training step of the first NaN or inf, with its batch and random state, or None."""
        return self._call(kept_step)

    # Views.

    def report(self) -> str:
        """The verdict, the peaks and the lines behind them, as text. See also `findings`."""
        return self._call(report_text)

    @checked_keywords
    def plot(
        self,
        *,
        x: str | None = None,
        by: str | None = None,
        stream: int | None = None,
        thread: int | None = None,
        least_bytes: int | str = 0,
        ax: "Axes | None" = None,
        worker: str | None = None,
        device: str | None = None,
        allocator: str | None = None,
        memory: str | None = None,
    ) -> "Figure":
        """Draws live memory over time, and returns the matplotlib figure.

        The figure follows your matplotlib style, and is not registered with pyplot.

        Parameters
        ----------
        x
            "time" or "event". The default is time, if the recording has timestamps.
        by
            What the colours tell apart: "line", "size", "stream", "thread", "task", or for
            PyTorch's memory "role".
        stream, thread
            Only blocks of this stream or thread, as `blocks` lists them.
        least_bytes
            Only blocks of at least this size: a number of bytes, or text such as "1MiB".
        ax
            Axes to draw on, instead of a new figure.
        worker, device, allocator, memory
            The memory space to draw, as `summary()` lists it.
        """
        from gpudebug.views.plot import plot

        space = _given(worker=worker, device=device, allocator=allocator, memory=memory)
        return self._call(
            plot, x=x, by=by, stream=stream, thread=thread, least_bytes=least_bytes, ax=ax, **space
        )

    def show(self) -> "View | None":
        """Displays the report and the widget. Outside a notebook, prints the report.

        The result has the `selection` of this widget alone, and a `close()` that frees its memory.
        """
        from gpudebug.widgets.app import show

        return self._call(show)

    @property
    def selection(self) -> pd.DataFrame:
        """The rows of `blocks` that a click or a drag in this recording's widget listed.

        A click adds the column `age_ns`, and a drag adds `change`.
        """
        from gpudebug.widgets.app import selection

        return self._call(selection)

    # Files.

    def save(self, path: PathLike) -> Path:
        """Writes the whole recording to one file, which `gpudebug.load` opens. Returns its path.

        An earlier file at that path stays until the new one is complete. Like `export`, it refuses
        to write over the recorded script or notebook, a file among the script's arguments, or a
        file that was loaded. Only a saved recording may be saved again over itself.

        Parameters
        ----------
        path
            The file to write. By convention its name ends in ".gpudebug".
        """
        # A saved recording loses nothing by being saved again over its own file.
        with self._sparing_inputs(but_itself=True):
            return self._call(archive.save, Path(path).expanduser())

    def export(self, path: PathLike, format: str | None = None) -> list[Path]:
        """Writes the recording in another tool's format, and returns the paths written.

        An RMM log gets a file per device if there are several, and a `Worker` column for a cluster.
        Loading it gives back every event with its time to the microsecond, but no stacks, reserved
        bytes, or blocks that were live from start to end.

        Parameters
        ----------
        path
            The file or folder to write.
        format
            "rmm" (.csv), "perfetto" (.json), "html", "npz", "npy" or "dumpdata" (.dump).
            By default it follows from the suffix of `path`.
        """
        with self._sparing_inputs():
            return self._call(export, Path(path).expanduser(), format)

    @checked_keywords
    def export_replay(
        self,
        path: PathLike,
        *,
        verify: bool = False,
        reduce: bool | int | str | None = None,
        start_at: int | None = None,
        on_numpy: bool = False,
        synchronize: bool = False,
        timeout: float = 600.0,
    ) -> "ReplayExport":
        """Writes the traced calls as a notebook or script, with a data file beside it.

        Of PyTorch code it writes the operator that gave NaN or inf, with its inputs.

        Parameters
        ----------
        path
            A name that ends in ".ipynb" or ".py".
        verify
            Run the file in a fresh process, and compare its results with the recording.
        reduce
            Keep only the calls that a target needs, and verify. The target is the error (True
            or "error"), the first NaN ("nan"), a variable's name, a `call_id`, or the kind of a
            finding of the checks, such as "index". Without an error, True is their first finding.
        start_at
            Start at this `call_id`, loading what earlier calls computed, and verify.
        on_numpy
            Write CuPy's calls as NumPy's, so that the file runs with no GPU.
        synchronize
            Wait for the GPU after each call, which pins a delayed CUDA error to its cause.
        timeout
            Stop each verifying run after this many seconds.

        Returns
        -------
        ReplayExport
            Has `path`, `data_path`, the numbers of `calls` and `snapshots`, and, if it was
            verified, a `verdict` with `reproduced` and `text`. Printing it gives a summary.
        """
        from gpudebug.replay.export import export_replay

        with self._sparing_inputs():
            return self._call(
                export_replay,
                Path(path),
                verify=verify,
                reduce=reduce,
                start_at=start_at,
                on_numpy=on_numpy,
                synchronize=synchronize,
                timeout=timeout,
            )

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

    def _sparing_inputs(self, but_itself: bool = False) -> AbstractContextManager[None]:
        trace = self._trace
        files = [] if but_itself and trace.is_archive else trace.inputs
        return sparing([*files, *code_files(trace.meta)])

    def _table(self, build: Callable[[Trace], pd.DataFrame]) -> pd.DataFrame:
        """Cached, because `rec.events[rec.events.nbytes > 0]` asks for the table twice."""
        if isinstance(self._source, Session) and self._source.running:
            return self._call(build)
        if build not in self._tables:
            self._tables[build] = self._call(build)
        with muted():
            return self._tables[build].copy(deep=False)


def _given(**space: str | None) -> dict[str, str]:
    return {name: value for name, value in space.items() if value is not None}
