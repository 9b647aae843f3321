"""Address space set aside for the diagnosis, for when the code has used up the process's limit."""

import mmap
from contextlib import suppress

from gpudebug.heap import states

MAX_BYTES = 96 << 20
MAX_SHARE = 1 / 8  # of the room under a limit, which the code has to do without


class Reserve:
    """Its pages are never touched, so it takes no RAM."""

    def __init__(self) -> None:
        rooms = [row["limit_bytes"] - row["limited_bytes"] for row in states.host_limits()]
        self.nbytes = int(min([MAX_BYTES, *(MAX_SHARE * room for room in rooms)]))
        self._mapping = None
        with suppress(OSError, OverflowError):
            self._mapping = mmap.mmap(-1, self.nbytes, mmap.MAP_PRIVATE)
        if self._mapping is None:
            self.nbytes = 0

    def give_back(self) -> None:
        self._mapping = None
