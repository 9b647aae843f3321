"""How much of the disk a running recording may take, and what it says when that is reached."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from gpudebug.capture._recorder import OVER_BUDGET, Recorder
from gpudebug.store.schema import Schema
from gpudebug.store.tables.context import NOTES
from gpudebug.units import format_bytes

FREE_BYTES_LEFT = 1 << 30
LARGEST_BOUND = 1 << 60
FILE_BYTES = 4096  # what even the smallest file takes
TABLE_SHARE = 1 / 16  # of the bound, for any one table. A report reads each into memory.
# So much of a table may come out of the room that is kept for allocations.
ESSENTIAL_TABLE_SHARE = 1 / 256

# What the recorder may give up, by the name of its flag: the kind of note, and what it says.
_ECONOMIES = {
    "thinned_reserved": (
        "info",
        "reserved bytes keep only their highest and last level in each stretch of time",
    ),
    "merged_lanes": ("info", "events of later threads and streams have the thread and stream 0"),
    "merged_transfers": ("info", "the copies and waits that blocked least have lost their lines"),
    "shortened_stacks": (
        "info",
        "later stacks have each function only once, and leave out eval() and exec()",
    ),
    "lost_frames": (
        "dropped",
        "no more stacks were stored, so later lines count as the lines that called them",
    ),
}


def spare_bytes(folder: Path, used_bytes: int = 0) -> int:
    """The most that a writer may have on this disk, with the `used_bytes` that it has there.

    It leaves FREE_BYTES_LEFT, or half of the room on a disk with less than twice that.
    """
    disk = shutil.disk_usage(folder)
    room = disk.free + used_bytes
    # Some network and user-space file systems report no size at all.
    return max(room - FREE_BYTES_LEFT, room // 2) if disk.total else LARGEST_BOUND


class DiskBound:
    """Keeps the recorder's bound at `max_bytes`, or lower while the disk has less to spare."""

    def __init__(self, recorder: Recorder, folder: Path, max_bytes: int) -> None:
        self._recorder, self._folder = recorder, folder
        self._max_bytes = min(max_bytes, LARGEST_BOUND)
        recorder.set_bound(self._max_bytes)
        self.follow_free_space()
        recorder.spend(4 * FILE_BYTES, True)  # for the folder itself, its metadata and its marks

    def follow_free_space(self) -> None:
        with suppress(OSError):  # the folder has been removed; its open files go on
            spare = spare_bytes(self._folder, self._recorder.used_bytes)
            self._recorder.set_bound(min(self._max_bytes, spare))

    @property
    def is_short_of_space(self) -> bool:
        return self._recorder.bound_bytes < self._max_bytes

    @property
    def description(self) -> str:
        size = format_bytes(self._recorder.bound_bytes)
        if self.is_short_of_space:
            return f"the {size} that the disk can spare"
        return f"{size} on disk (--max-disk-bytes)"

    def refusal(self, code: int) -> str:
        """Why a log stopped with this errno."""
        return f"it reached {self.description}" if code == OVER_BUDGET else os.strerror(code)

    def spend(self, nbytes: int) -> bool:
        """Counts bytes that are about to be written, or returns False if they do not fit."""
        return self._recorder.spend(nbytes, False)

    def admit_row(self, schema: Schema, size: int, nbytes: int, essential: bool) -> bool:
        bound, grown = self._recorder.bound_bytes, size + nbytes
        essential |= schema is NOTES or grown <= ESSENTIAL_TABLE_SHARE * bound
        cost = nbytes if size else nbytes + FILE_BYTES
        return grown <= TABLE_SHARE * bound and self._recorder.spend(cost, essential)

    def is_crowded(self, table_size: int) -> bool:
        return table_size > TABLE_SHARE / 2 * self._recorder.bound_bytes

    def economies(self) -> list[tuple[str, str]]:
        return [note for flag, note in _ECONOMIES.items() if getattr(self._recorder, flag)]
