"""The functions at the top of the package."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpudebug.capture import history, interrupts, session, survivors
from gpudebug.capture.muting import muted
from gpudebug.capture.options import NAMES, LogTarget, Options
from gpudebug.capture.ranks import Rank
from gpudebug.capture.session import Session
from gpudebug.capture.whereabouts import whereabouts
from gpudebug.errors import NotFoundError, UsageError
from gpudebug.formats import registry
from gpudebug.heap import releasing, search
from gpudebug.keywords import checked_keywords
from gpudebug.log import get_logger
from gpudebug.recording import PathLike, Recording
from gpudebug.store import recovery
from gpudebug.store.inputs import check_is_no_input, code_files
from gpudebug.store.trace import Trace
from gpudebug.views.recovery import choice_text

if TYPE_CHECKING:
    from gpudebug.views.diff import Diff


class record:
    """Records the code in a `with` block, as `%%trace_alloc` does for a cell.

        with gpudebug.record() as rec:
            train()
        print(rec.report())

    `rec` is a `Recording`. A size is a number of bytes, or text such as "100MB" or "2GiB".

    Parameters
    ----------
    save
        Save the recording to this path when the block ends, however it ends. With `training` under
        torchrun, each rank above 0 writes "NAME.rankN.gpudebug" beside it; `load` opens them all.
    log_file
        Write an RMM log as the code runs: a path, an open text file, or a list of them.
        True stands for the path in GPUDEBUG_LOG_FILE. A target that fails is named in the report,
        and the others go on. An open file is left open.
    auto_flush
        Flush the RMM log after each event. This applies only to plain files: writing to any other
        stream, such as a StringIO, would mean running Python inside the allocator.
    dask
        Also record the workers of this Dask client.
    max_disk_bytes
        Keep the running recording within this size on disk. A long run is folded to fit: totals,
        peaks and live blocks stay exact, and most short-lived blocks leave `rec.events`.
        The least is 1 MiB. Dask workers share half of it, and `log_file` does not count.
    into
        Treat these installed packages or modules as your own code: their lines are named, and
        their calls are traced.
    api
        Also record NumPy and CuPy calls, for `rec.calls` and `rec.export_replay`. Calls in
        your functions are traced, but not those written directly in the `with` block.
    max_calls
        Stop logging calls for replay after this many. They are still checked for NaN and inf.
    max_saved_bytes
        Stop tracing calls once their saved inputs reach this size.
    training
        Watch PyTorch training step by step, for `rec.steps`. At the first NaN or inf, name the
        step and the layer, and find the operator by running that step again on a copy.
    check
        Find what a GPU hides: indices out of range, writes out of bounds and reads of uninitialised
        memory. PyTorch's device-side asserts become ordinary errors. It traces calls as `api`
        does, and may pad allocations, fill uninitialised memory and wait for the device.
    against_numpy
        Check, and also run each CuPy call with NumPy or SciPy, to name the first that differs.
    tensors
        Also record calls and the statistics of their tensors, which finds the first NaN.
        `stop_on_nan`, `ignore` and the `keep` options turn this on, unless `training` is given.
    stop_on_nan
        Raise `NonFiniteError` at the call that produces the first NaN or inf. With `training`,
        raise it before the optimizer spoils the weights.
    ignore
        Expect NaN, inf and wrapped integers on these lines (12, or "model.py:12"), or in the calls,
        modules and variables of these names. They raise no alarm, and do not stop the code.
        With `check`, the same goes for its findings, and `tensors` is not turned on.
    keep
        Keep the values of the tensors of calls with these names, such as "exp", for `rec.tensor`.
    keep_line
        Keep those of the calls on these lines.
    keep_every
        Keep those of every N-th call.
    keep_all
        Keep those of every call.
    tensor_budget
        Keep at most this size of values on disk.
    """

    @checked_keywords
    def __init__(
        self,
        *,
        save: PathLike | None = None,
        log_file: LogTarget | Sequence[LogTarget] | bool | None = None,
        auto_flush: bool = False,
        dask: Any = None,
        max_disk_bytes: int | str = "4GiB",
        into: str | Iterable[str] = (),
        api: bool = False,
        max_calls: int = 2_000_000,
        max_saved_bytes: int | str = "2GiB",
        training: bool = False,
        check: bool = False,
        against_numpy: bool = False,
        tensors: bool = False,
        stop_on_nan: bool = False,
        ignore: str | int | Iterable[str | int] = (),
        keep: str | Iterable[str] = (),
        keep_line: int | Iterable[int] = (),
        keep_every: int = 0,
        keep_all: bool = False,
        tensor_budget: int | str = "1GiB",
    ) -> None:
        into = _listed(into, str, "into= takes names of packages")
        ignore = _listed(ignore, (str, int), "ignore= takes names and line numbers")
        keep = _listed(keep, str, "keep= takes names of calls, such as 'exp'")
        keep_line = _listed(keep_line, int, "keep_line= takes line numbers")
        # Every keyword but `save` is a field of Options, with the same name and default.
        self._options = Options(
            **{name: _plain(v) for name, v in locals().items() if name in NAMES}
        )
        self._rank = Rank.here() if training and save is not None else Rank()
        self._save = None if save is None else self._rank.file(Path(save).expanduser().absolute())
        self._running: list[Session] = []

    @interrupts.uninterrupted
    def __enter__(self) -> Recording:
        caller = sys._getframe(1)
        if self._save:
            check_destination(self._save, Path(caller.f_code.co_filename))
        key = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        started = Session(self._options, cell_key=key, **self._rank.meta)
        recording = Recording(started)
        self._running.append(started)
        try:
            started.start(caller.f_globals, caller.f_code.co_filename)
            if self._save:
                self._rank.leave_address(started, self._save)
            interrupts.deliver()
            return recording
        except BaseException:  # such as an interrupt while it started: no __exit__ will follow
            self._running.pop().stop()
            raise

    @interrupts.uninterrupted
    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        started, path = self._running.pop(), self._save
        started.stop_and_save(error, lambda: path and Recording(started).save(path))


def _plain(value: Any) -> Any:
    """A value that was taken from one of our tables is a NumPy scalar."""
    return value.item() if isinstance(value, np.generic) else value


def _listed(given: object, kind: type | tuple[type, ...], rule: str) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [] if given is None else [given]
    values = [_plain(value) for value in given]
    if wrong := [value for value in values if not isinstance(value, kind)]:
        raise UsageError(f"{rule}, not {wrong[0]!r}.")
    return values


def check_destination(path: Path, *inputs: Path) -> None:
    """Raises if nothing can be saved at `path`, so that this is known before a long run."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        problem = "it is a folder" if path.is_dir() else f"{path.parent} is not a writable folder"
        raise UsageError(f"Cannot save to {path}: {problem}.")
    check_is_no_input(path, [*inputs, *code_files(whereabouts())])


def last() -> Recording:
    """The latest recording of this process, or the running one if there is one.

    Raises
    ------
    NotFoundError
        If nothing has been recorded yet.
    """
    source: Session | Trace | None = next(reversed(session.active), None)
    if (source := source or next(history.recent(), None)) is None:
        raise NotFoundError("Nothing has been recorded yet. Put %%trace_alloc on a cell first.")
    return Recording(source)


def recover(id: str | None = None) -> Recording:
    """A recording that a dead or restarted process left unfinished, whole up to its last event.

    Its report says when and where it ran.

    A recording is this notebook's if it has the same path, as Jupyter or VS Code tells the kernel,
    or if it is from before a restart of this kernel. The line that the report gives is:

    - after a segfault, an abort or the like, or `exit()` in native code, that of the thread that
      did it, or of the thread that began the recording if the former runs no Python;
    - after SIGTERM, SIGHUP, SIGQUIT or SIGXCPU with no handler of yours, that of the thread that
      began the recording;
    - after a restart, the one that was interrupted, or during an `await` the last allocation's;
    - after `kill -9`, the out-of-memory killer or `os._exit()`, the last one seen.

    For that last case the stack is sampled every 20 ms, or every 250 ms if it is costly to read.
    The code is not stopped for it, so a sample may join the frames of two moments. A Dask worker,
    or a sandbox that forbids `process_vm_readv`, leaves only the line of the last allocation.

    Parameters
    ----------
    id
        As `%gpu_recover --list` or `gpudebug recover --list` shows it. The default is this
        notebook's latest, or else the latest of all.

    Raises
    ------
    NotFoundError
        If the cache holds no such recording.
    """
    here = whereabouts()
    with muted():
        found = recovery.recover(here, id)
    in_kernel = "kernel" in here
    if found.skipped or (in_kernel and not (id or found.chosen.is_own)):
        command = "%gpu_recover" if in_kernel else "gpudebug recover"
        get_logger("RECOVERY").warning("%s", choice_text(found, in_kernel, command))
    return Recording(found.trace)


def load(path: PathLike) -> Recording:
    """Opens a saved recording, or another tool's file or folder. It executes nothing.

    Parameters
    ----------
    path
        A saved recording, an RMM log, a PyTorch memory snapshot, a log of vitals or of
        MindSpore, a `.npy` or `.npz` file, or a file or folder of tensor dumps.
        The file of a job's rank 0 brings those of the other ranks with it.

    Raises
    ------
    NotFoundError
        If there is no such file or folder.
    FormatError
        If the file is damaged, or in no format that gpudebug reads.
    """
    if path == "":  # as from an unset variable; Path would take it for the current folder
        raise NotFoundError("The path to open is empty.")
    with muted():
        trace = registry.load(Path(path).expanduser())
    trace.path = Path(path).expanduser().absolute()
    return Recording(trace)


def holders() -> pd.DataFrame:
    """A row per live buffer of the array libraries, largest first, with what holds it.

    Views, and arrays of different libraries over the same memory, are one buffer. In a path, a
    step that Python has no syntax for is in angle brackets:

        f.<closure x>                       a closure
        load.<lru_cache of (3)>             the cached result of load(3)
        batches.<local x>                   a suspended generator or coroutine
        loss.grad_fn.<saved for backward>   PyTorch's autograd graph
        plt.<open figures>[3]               a figure that pyplot keeps until it is closed
        d.<key>, s.<member>, x.<list>       a key, a set's member, an unnamed reference of a C type
        <Model>.weights, finished f(): x    an object or a frame that no name leads to
        train(): x                          a function that is running, in any thread
        traceback of In[7], forward(): h    a frame of the last error

    PyTorch's tensors go by their names in `named_parameters()`, and a DataFrame's arrays by their
    column. Any other path ends where it enters a library's private attributes.

    Columns
    -------
    worker, device, allocator, memory
        The memory space, such as "", "cuda:0", "cupy" and "device".
    nbytes, address
        The whole buffer.
    kind
        What holds it: "variable", "view", "history", "traceback", "cycle", "cache" or "unknown".
        An `_` that you bound and an error that you saved are variables. One "unknown" row stands
        for what a pool counts as used and no Python object explains.
    path
        The shortest way to reach it, such as `model.cache['k'][3]`.
    also_held_by
        Other variables, outputs and tracebacks that lead to it.
    view_bytes
        For a view, the bytes that it shows.
    filename, lineno, source
        The line that made it, if a recording saw that; JAX knows its own. It is matched by address
        and size, so an untraced array that reuses both is given the old line.
    """
    with muted():
        return search.holders(traces=survivors.sources())


def release(*, dry_run: bool = False) -> releasing.Release:
    """Lets go of arrays that no variable of yours holds, and returns idle pool blocks.

    It creates no CUDA context on a GPU that you have not used. An array that only borrows its
    memory, as from `np.frombuffer`, counts as freed only if its owner is gone and the process
    shrank by that much.

    Parameters
    ----------
    dry_run
        Only tell what would be released.

    Returns
    -------
    Release
        Has `freed_bytes`, of the arrays that are gone, and `returned_bytes`, which the GPU
        driver got back. Printing it gives the details.
    """
    with muted():
        return releasing.release(traces=survivors.sources(), dry_run=dry_run)


def diff(
    before: Recording | PathLike,
    after: Recording | PathLike,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> "Diff":
    """Which lines grew, and which tensors differ, between two runs.

    Cells and files are matched by their text and the end of their path, and lines by their text.
    Workers whose names differ between the runs are added up as "all workers".

    Parameters
    ----------
    before, after
        Each is a recording, or a path that `load` opens.
    rtol, atol
        Values agree within `atol + rtol * abs(before)`. By default the tolerances suit each
        pair's dtypes and operation.

    Returns
    -------
    Diff
        Printing it gives the verdict. Its tables `lines` and `tensors` have the details.
    """
    from gpudebug.views.diff import diff as diff_traces

    traces = [
        (side if isinstance(side, Recording) else load(side))._trace for side in (before, after)
    ]
    with muted():
        return diff_traces(*traces, rtol=rtol, atol=atol)
