"""Writes an RMM log while the traced code runs."""

import io
import os
import threading
from functools import partial
from io import FileIO
from pathlib import Path
from typing import IO, Any

from gpudebug.analysis.memory.folded import folded_event_count
from gpudebug.capture.probe import Probe
from gpudebug.capture.session_writer import SessionWriter
from gpudebug.errors import UsageError
from gpudebug.formats.rmm import names, writer
from gpudebug.store.descriptors import open_aside, set_aside
from gpudebug.store.tables.folded import FOLDS
from gpudebug.store.trace import Trace


class _Stream:
    """The user's open stream. It gets every device's rows, and stays open."""

    def __init__(self, stream: IO[Any]) -> None:
        self.name = str(getattr(stream, "name", "the log stream"))
        self._stream = stream
        self._binary = isinstance(stream, io.RawIOBase | io.BufferedIOBase)
        # Not just any fileno(): a gzip file's, or a kernel's stdout's, is not where its text goes.
        buffer = getattr(stream, "buffer", stream)
        raw = getattr(buffer, "raw", buffer)
        self.has_descriptor = isinstance(raw, io.FileIO) and stream.writable()

    def begin(self) -> None:
        self.write("", writer.header())

    def add_device(self, device: str) -> None:
        pass

    def descriptor(self, device: str) -> int:
        return self._stream.fileno()

    def write(self, device: str, text: bytes) -> None:
        self._stream.write(text if self._binary else text.decode())
        self._stream.flush()

    def close(self) -> None:
        pass


class _Files:
    """A file per device, each begun when its device first appears."""

    has_descriptor = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()  # the traced code may change directory
        self.name = str(self._path)
        self._files: dict[Path, IO[bytes]] = {}
        self._lock = threading.RLock()

    def begin(self) -> None:
        if self._path.is_dir():
            raise OSError("it is a folder")
        self.add_device("host")

    def add_device(self, device: str) -> IO[bytes]:
        path = names.for_device(self._path, device)
        with self._lock:
            if path not in self._files:
                # Unbuffered, so that a forked child has nothing to write again when it exits.
                self._files[path] = FileIO(path, "w", opener=partial(open_aside, mode=0o666))
                self.write(device, writer.header())
            return self._files[path]

    def descriptor(self, device: str) -> int:
        return self.add_device(device).fileno()

    def write(self, device: str, text: bytes) -> None:
        file, rest = self.add_device(device), memoryview(text)
        while rest:
            rest = rest[file.write(rest) :]

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class RmmLogProbe(Probe):
    """Copies new events from the recording, or with `auto_flush` has the recorder write each."""

    def __init__(self, session: SessionWriter) -> None:
        super().__init__(session)
        self._targets: list[_Stream | _Files] = []
        self._failed: list[_Stream | _Files] = []
        self._descriptors: list[int] = []
        self._copied = [0, 0]  # of the recorder's events, and of imported ones
        self._lock = threading.Lock()

    def start(self) -> None:
        given: Any = self.session.options.log_file
        if given is None or given is False:
            return
        try:
            for each in dict.fromkeys(given if isinstance(given, list | tuple) else [given]):
                self._begin(each)
        except UsageError:
            self._close()
            raise
        self.session.pool_listeners.append(self._add_pool)

    def poll(self) -> None:
        self.flush()

    def flush(self) -> None:
        if not self._targets:
            return
        with self._lock:
            own, late = self.session.snapshot_apart()
            self._copy(0, own, [each for each in self._targets if not self._is_direct(each)])
            self._copy(1, late, self._targets)

    def finish(self, trace: Trace) -> None:
        try:
            self.flush()
        finally:
            self._close()

    def _begin(self, given: Any) -> None:
        is_path = isinstance(given, str | os.PathLike)
        if not (is_path or hasattr(given, "write")):
            raise UsageError(f"log_file= takes a path, an open stream or a list, not {given!r}.")
        try:
            self._targets.append(_Files(given) if is_path else _Stream(given))
            self._targets[-1].begin()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"--log-file (log_file=): cannot write {given}: {cause}.") from None

    def _is_direct(self, target: _Stream | _Files) -> bool:
        return self.session.options.auto_flush and target.has_descriptor

    def _add_pool(self, pool_id: int, pool: dict[str, Any]) -> None:
        for target in self._targets:
            target.add_device(pool["device"])
            if self._is_direct(target):
                # Our own copy, in case the traced code closes its stream and the number is reused.
                self._descriptors.append(set_aside(os.dup(target.descriptor(pool["device"]))))
                self.session.recorder.add_sink(
                    self._descriptors[-1], pool_id, writer.row_ending(pool)
                )

    def _copy(self, source: int, trace: Trace, targets: list[_Stream | _Files]) -> None:
        folded = folded_event_count(trace)
        start, self._copied[source] = self._copied[source] - folded, len(trace.events) + folded
        targets = [each for each in targets if each not in self._failed]
        if not targets or start >= len(trace.events):
            return
        if folded and start < trace.table(FOLDS)["seq"].max():
            self._failed += targets
            self.session.note_bound(
                "dropped",
                "events were folded before they reached the RMM log, so that log ends early; "
                "--auto-flush writes each one at once",
            )
            return
        for device, text in writer.rows(trace, start):
            for target in (each for each in targets if each not in self._failed):
                try:
                    target.write(device, text)
                except (OSError, ValueError) as error:
                    self._failed.append(target)
                    self.session.note(
                        "dropped",
                        f"The RMM log in {target.name} is incomplete ({error}). "
                        "Exporting the recording writes a whole one.",
                    )

    def _close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
        while self._targets:
            self._targets.pop().close()
