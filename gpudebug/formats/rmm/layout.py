"""Works out a log's columns from its header or from a row, and parses single rows."""

import csv
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpudebug.formats.rmm import values

RMM_COLUMNS = ("thread", "time", "action", "pointer", "size", "stream")
SPACE_COLUMNS = ("device", "allocator", "memory", "worker")  # the further columns that we write
MEMORY_KINDS = ("device", "managed", "pinned", "host")
MAX_ROW_CHARACTERS = 100_000

# rmm.csv_log(), which gives a free no size, and times in seconds.
_LEGACY_NAMES = {
    "eventtype": "action",
    "deviceid": "device",
    "address": "pointer",
    "sizebytes": "size",
    "start": "seconds",
}
_LEGACY_COLUMNS = ("action", "device", "pointer", "stream", "size", "", "", "", "seconds", "", "")
_WITHOUT_HEADER = [
    RMM_COLUMNS,
    RMM_COLUMNS[1:],
    RMM_COLUMNS + SPACE_COLUMNS[:3],
    RMM_COLUMNS + SPACE_COLUMNS,
    _LEGACY_COLUMNS,
    (*_LEGACY_COLUMNS, "location"),
]
_NEEDED = ("action", "pointer", "size")
_LANE_COLUMNS = ("thread", "stream", "location", *SPACE_COLUMNS)
_SEPARATORS = ",;\t|"
_HEADER_WORD = re.compile("size|pointer", re.IGNORECASE)


class Lane(NamedTuple):
    """The labels that many rows share, such as the thread. One that the log lacks is ""."""

    thread: int
    stream: int
    location: str
    device: str
    allocator: str
    memory: str
    worker: str


class Row(NamedTuple):
    action: int
    address: int
    nbytes: int
    time: tuple[int, int] | None
    lane: Lane


@dataclass(frozen=True)
class Layout:
    """The columns and the separator of one log."""

    columns: tuple[str, ...]  # "" for one that is passed over
    separator: str

    @cached_property
    def roles(self) -> bytes:
        """The columns as `_rows.parse` takes them; empty if it cannot parse this layout."""
        letters = {"time": "t", "action": "a", "pointer": "p", "size": "s"}
        letters |= dict.fromkeys(_LANE_COLUMNS, "l") | {"thread": "h"}
        roles = "".join(letters.get(column, "-") for column in self.columns)
        return b"" if "seconds" in self.columns else roles.encode()

    def read(self, line: str) -> Row | None:
        """Parses a line.

        Returns None if it is not a row, and raises ValueError if it is damaged.
        """
        cells = _split(line, self.separator)
        position, surplus = self.columns.index("action"), len(cells) - len(self.columns)
        if surplus > 0 and values.action(cells[surplus + position].lower()):
            cells, surplus = cells[surplus:], 0  # a logger's prefix, with separators of its own
        named = dict(zip(self.columns, cells, strict=False))
        action_text, pointer_text, size_text = (named.get(name, "").lower() for name in _NEEDED)
        action = values.action(action_text)
        if action is None:
            if pointer_text.startswith("0x") and size_text.isdigit():
                raise ValueError(f"{action_text[:40]!r} is not an action")
            return None
        if any(self.columns[len(cells) :]) or (surplus > 0 and any(cells[-surplus:])):
            raise ValueError(f"it has {len(cells)} fields instead of {len(self.columns)}")
        address = values.pointer(pointer_text)
        nbytes = values.size(size_text, "," if self.separator == ";" else ".")
        time_text = named.get("time", named.get("seconds", "")).lower()
        time = values.time(time_text, seconds="seconds" in named)
        return Row(action, address, nbytes, time, _lane(named))


def from_header(line: str) -> Layout | None:
    if not _HEADER_WORD.search(line):
        return None
    for separator in _SEPARATORS:
        names = [re.sub("[^a-z]", "", cell.lower()) for cell in _split(line, separator)]
        if "eventtype" in names:
            known = _LEGACY_NAMES | {"stream": "stream", "location": "location"}
        else:
            known = {name: name for name in RMM_COLUMNS + SPACE_COLUMNS} | {"sizebytes": "size"}
            if names[-5:] == [*RMM_COLUMNS[1:]] and "".join(names[:-5]).endswith("thread"):
                names[-6] = "thread"  # perhaps after a logger's prefix
        columns = [known.get(name, "") for name in names]
        if all(name in columns for name in _NEEDED):
            for name in filter(None, columns):
                if columns.count(name) > 1:
                    raise values.AmbiguousValueError(f"two columns are named {name!r}. Remove one")
            return Layout(tuple(columns), separator)
        expected = _NEEDED if "eventtype" in names and "device" in columns else RMM_COLUMNS
        if len(missing := [name for name in expected if name not in columns]) == 1:
            raise values.AmbiguousValueError(f"the RMM log has no {missing[0].title()} column")
    return None


def from_row(line: str) -> Layout | None:
    """Recognises the layout of a log with no header, by trying the known ones on a row."""
    for separator in _SEPARATORS:
        width = len(_split(line, separator))
        fitting = [columns for columns in _WITHOUT_HEADER if len(columns) == width]
        for columns in fitting or ([RMM_COLUMNS] if width > len(RMM_COLUMNS) else []):
            layout = Layout(columns, separator)
            try:
                row = layout.read(line)
            except ValueError:
                continue
            if row and row.time:
                return layout
    return None


def _split(line: str, separator: str) -> list[str]:
    if len(line) > MAX_ROW_CHARACTERS:
        return []
    line = line.lstrip("\ufeff")
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]


def _lane(named: dict[str, str]) -> Lane:
    try:
        thread = values.identifier(named.get("thread", "0").lower())
    except ValueError:  # another writer's text ran into the row, or the thread has a name
        digits = re.search(r"\d{1,18}$", named["thread"])
        thread = int(digits[0]) if digits else 0
    stream = values.identifier(named.get("stream", "0").lower())
    device, allocator, memory = (named.get(name, "").lower() for name in SPACE_COLUMNS[:3])
    if "allocator" not in named:
        memory = ""  # someone else's column of the same name
    elif "memory" in named and memory not in MEMORY_KINDS:
        raise ValueError(f"{memory[:40]!r} is not a kind of memory")
    if (number := device.removesuffix(".0")).isdigit():  # pandas may have saved it as a float
        device = f"cuda:{number}"
    worker = named.get("worker", "").removeprefix("'")
    return Lane(
        thread % 2**63, stream, named.get("location", ""), device, allocator, memory, worker
    )
