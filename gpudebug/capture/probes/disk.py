"""Follows the disk's free space, and notes what the recorder gave up to stay within its bound."""

from gpudebug.capture.probe import Probe
from gpudebug.store.trace import Trace


class DiskProbe(Probe):
    def poll(self) -> None:
        self.session.disk.follow_free_space()
        self._note_economies()

    def finish(self, trace: Trace) -> None:
        self._note_economies()

    def _note_economies(self) -> None:
        session = self.session
        for kind, consequence in session.disk.economies():
            session.note_bound(kind, consequence)
        for table in session.full_tables:
            session.note_bound("dropped", f"the table of {table} takes no more rows")
        if session.disk.is_short_of_space:
            session.meta["spare_disk_bytes"] = session.recorder.bound_bytes
