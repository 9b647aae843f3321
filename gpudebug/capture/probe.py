"""A probe gathers one kind of evidence for a session."""

from typing import ClassVar

from gpudebug.capture.session_writer import SessionWriter
from gpudebug.store.trace import Trace


class Probe:
    """The session calls these methods with allocation capture muted in the calling thread.

    An exception from one becomes a note in the report and never reaches the user's code, except
    that a `UsageError` from `start` cancels the recording before that code runs.
    """

    # With a name here, `start` waits until the user has imported that module.
    library: ClassVar[str | None] = None

    def __init__(self, session: SessionWriter) -> None:
        self.session = session

    def prepare(self) -> None:
        """Load what `start` needs. The clock is not running yet, so no timeline shows the wait."""

    def start(self) -> None:
        """Begin, or do nothing if `session.options` do not ask for this probe."""

    def poll(self) -> None:
        """Called a few times a second from a background thread, so it makes no CUDA call."""

    def flush(self) -> None:
        """Hand over whatever is buffered; the user called `rec.flush()`."""

    def stop(self, error: BaseException | None) -> None:
        """Restore what was replaced. `error` ended the user's code; keep no reference to it."""

    def finish(self, trace: Trace) -> None:
        """Once every probe has stopped: add tables that depend on what was captured."""
