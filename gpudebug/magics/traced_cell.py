"""One run of a cell under our magics."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from gpudebug.api import check_destination
from gpudebug.capture.interrupts import PATIENCE_S, held_back
from gpudebug.capture.muting import muted
from gpudebug.capture.options import Options
from gpudebug.capture.session import Session
from gpudebug.errors import GpudebugError, StorageError
from gpudebug.heap import arrow_arena
from gpudebug.log import get_logger
from gpudebug.magics import frontend
from gpudebug.magics.header import header_length, read_request
from gpudebug.magics.vitals import VitalsCellView
from gpudebug.recording import Recording

# The file names under which IPython's own magics compile a body.
_STACKED_FILENAMES = {"time": ["<timed exec>", "<timed eval>"], "timeit": ["<magic-timeit>"]}


class TracedCell:
    """Owns the session of one cell: starts it, stops it, and then saves and shows the result."""

    def __init__(self, shell: Any, typed: str, count: int, cell_id: str | None) -> None:
        self._shell = shell
        self._lines = typed.splitlines(keepends=True)
        self._request = read_request(self._lines)
        self._title = f"In[{count}]"
        self._key = cell_id or hashlib.sha256(typed.encode(errors="replace")).hexdigest()[:16]
        self._view: frontend.CellDisplay | None = None
        options = {**self._request.options, "allocations": self._request.magics != {"vitals"}}
        if "dask" in options:
            if options["dask"] not in shell.user_ns:
                raise UsageError(f"--dask: there is no variable named {options['dask']!r}.")
            options["dask"] = shell.user_ns[options["dask"]]
        for path in self._request.save_paths:
            check_destination(path)
        meta = {"title": self._title, "cell_key": self._key, "execution_count": count}
        self.session = Session(Options(**options), **meta)

    def start(self, filename: str, boundary: CodeType = InteractiveShell.run_code.__code__) -> None:
        arrow_arena.start_small()
        make_view = self._import_view()
        recording = Recording(self.session)
        # First, so that an earlier recording under these names is freed outside this one.
        for name in self._request.names:
            self._shell.user_ns.pop(name, None)
        typed = self._typed_sources(filename)
        try:
            self.session.start(self._shell.user_ns, filename, boundary, typed)
        except StorageError as error:
            print(f"gpudebug: this cell runs untraced. {error}", file=sys.stderr)
            self._request.quiet = True
            return
        self._shell.user_ns.update(dict.fromkeys(self._request.names, recording))
        if make_view:
            with self.session.guard("Starting the live view"):
                self._view = make_view(self.session.snapshot, self._key)

    def stop(self, error: BaseException | None) -> None:
        with _faults_printed("finish the recording"):
            self.session.stop_and_save(error, self._save)

    def _save(self) -> None:
        for path in self._request.save_paths:
            with _faults_printed("save the recording, which gpudebug.last() still has"):
                Recording(self.session).save(path)

    def finish(self, error: BaseException | None) -> None:
        try:
            self.stop(error)
        finally:
            self._show()

    def _show(self) -> None:
        if not self._request.quiet:
            task = "show the report, which gpudebug.last() still has"
            with _faults_printed(task), held_back(PATIENCE_S), muted():
                view = self._view or frontend.TextView(self.session.snapshot, self._key)
                view.finish(self.session.snapshot())

    def _import_view(self) -> frontend.DisplayMaker | None:
        """Imports the view before recording starts, so that our imports are not recorded."""
        if not self._request.quiet:
            with _faults_printed("load its widget"):
                tracing = self.session.options.allocations
                return frontend.cell_view(self._shell) if tracing else VitalsCellView
        return None

    def _typed_sources(self, filename: str) -> dict[str, tuple[str, str]]:
        sources = {filename: (self._title, "".join(self._lines))}
        first, *rest = self._lines[header_length(self._lines) :] or [""]
        magic = first.split()[0][2:] if first.lstrip().startswith("%%") else ""
        for compiled_as in _STACKED_FILENAMES.get(magic, []):
            sources[compiled_as] = (f"{self._title} %%{magic}", "".join(rest).lstrip("\n"))
        return sources


@contextmanager
def _faults_printed(task: str) -> Iterator[None]:
    """Prints our own errors instead of raising them, so that the cell's outcome stands."""
    try:
        yield
    except KeyboardInterrupt:  # which gets here only if we have kept the user waiting
        print(f"gpudebug was interrupted, and did not {task}.", file=sys.stderr)
        raise
    except Exception as error:
        get_logger("MAGIC").debug("could not %s", task, exc_info=True)
        cause = error if isinstance(error, GpudebugError) else repr(error)
        print(f"gpudebug could not {task}: {cause}", file=sys.stderr)
