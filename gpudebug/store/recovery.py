"""Lists the recordings that ended processes left unfinished, and chooses among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpudebug.errors import FormatError, NotFoundError
from gpudebug.store import cache, folder
from gpudebug.store.trace import Trace

DESCRIPTION = "the folders in its cache"


@dataclass(frozen=True)
class Leftover:
    """An unfinished recording in the cache."""

    path: Path
    meta: dict[str, Any]  # empty if it is damaged
    is_own: bool  # it is this notebook's

    @property
    def id(self) -> str:
        return self.path.name.partition("-")[2]

    @property
    def started_ns(self) -> int:
        return int(self.path.name.partition("-")[0])


@dataclass(frozen=True)
class Recovery:
    """The leftover that was opened, and what a reader should know of the choice."""

    trace: Trace
    chosen: Leftover
    others: int
    skipped: list[FormatError]  # of those that would have come first


def leftovers(here: Mapping[str, str]) -> list[Leftover]:
    """This notebook's first, and then the others, each newest first. `here` is as in `meta`."""
    found = []
    for path, meta in cache.unfinished():
        is_own = any(key in here and here[key] == meta.get(key) for key in ("kernel", "notebook"))
        found.append(Leftover(path, meta, is_own))
    return sorted(found, key=lambda leftover: not leftover.is_own)


def recover(here: Mapping[str, str], wanted: str | None = None) -> Recovery:
    """Opens the leftover with the id `wanted`, or else the first that can be read."""
    found = leftovers(here)
    if not found:
        raise NotFoundError(f"There is no unfinished recording in {cache.root()}.")
    skipped = []
    for leftover in [each for each in found if wanted in (None, each.id)]:
        try:
            trace = read(leftover.path)
        except FormatError as error:
            skipped.append(error)
        else:
            trace.path = leftover.path  # for next steps, since the latest may be another by then
            return Recovery(trace, leftover, len(found) - 1, skipped)
    if skipped:
        raise skipped[0]
    known = ", ".join(each.id for each in found[:10]) + (", ..." if found[10:] else "")
    raise NotFoundError(f"No unfinished recording has the id {wanted!r}. There are: {known}.")


def claims(path: Path, head: bytes) -> bool:
    return cache.is_entry(path)


def read(path: Path) -> Trace:
    try:
        entry = cache.Entry(path)
    except OSError as error:
        raise FormatError(f"The recording in {path} cannot be read: {error}.") from error
    trace = folder.read(entry)
    trace.inputs = list(path.rglob("*"))
    return trace
