"""This process's latest finished recordings."""

from collections import deque
from collections.abc import Iterator

from gpudebug.store import folder
from gpudebug.store.cache import Entry
from gpudebug.store.trace import Trace

KEPT = 8

# Only the latest stays in memory. The others are read again from the cache when asked for.
_entries: deque[Entry] = deque(maxlen=KEPT)
_latest: list[Trace] = []


def add(entry: Entry, trace: Trace) -> None:
    _entries.appendleft(entry)
    _latest[:] = [trace]


def forget(entry: Entry) -> None:
    if _entries and _entries[0] is entry:
        _entries.popleft()
        _latest.clear()


def recent() -> Iterator[Trace]:
    """Newest first. Each is opened only when the loop reaches it."""
    latest, entries = list(_latest), list(_entries)
    yield from latest
    for entry in entries[len(latest) :]:
        if entry.path.exists():
            yield folder.read(entry)
