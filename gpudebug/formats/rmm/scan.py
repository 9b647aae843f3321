"""Parses one log file into arrays, and counts the lines that were skipped."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.errors import FormatError
from gpudebug.formats import large_file
from gpudebug.formats.rmm import _rows, layout, values
from gpudebug.formats.rmm.layout import Lane, Layout
from gpudebug.store.events import COLUMNS, Action
from gpudebug.units import format_bytes

MAX_BYTES = 16 << 30
MAX_ROWS = 200_000_000
MAX_LINE_BYTES = 16 << 20
MAX_BLOCK_BYTES = 1 << 50  # more than any machine has; sums of such blocks would overflow

# The structs of _rows.c.
ROW = np.dtype(
    [(name, np.int64) for name in ("offset", "line", "time_ns", "nbytes")]
    + [(name, np.uint64) for name in ("address", "lane_key")]
    + [(name, np.int32) for name in ("action", "lane_id")]
)
KNOWN_LANE = np.dtype([("key", np.uint64), ("lane_id", np.int64)])
_KEPT = ("time_ns", "action", "lane_id", "address", "nbytes")
_LINE = re.compile(rb"[^\r\n]*")
_CUT = "the file ends in the middle of it"
_NO_LAYOUT = Layout((), ",")


@dataclass
class Tally:
    """How often something happened, and where it first did."""

    count: int = 0
    line: int = 0
    cause: str = ""

    def add(self, line: int, cause: str = "", count: int = 1) -> None:
        if count and (not self.count or line < self.line):
            self.line, self.cause = line, cause
        self.count += count


class Scan:
    """Parses one log file into columns.

    `columns["time_ns"]` holds clock readings, with -1 where there is none. Lane ids index `lanes`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.layout = _NO_LAYOUT
        self.lanes: dict[Lane, int] = {}
        self.period_ns = values.DAY_NS
        self.foreign, self.damaged, self.untimed = Tally(), Tally(), Tally()
        self.cut_short = False
        self._lane_of_key: dict[int, int] = {}
        self._known_lanes = np.full(1 << 14, np.array((0, -1), KNOWN_LANE))
        self._pieces: dict[str, list[NDArray[Any]]] = {name: [] for name in _KEPT}
        self._line_jumps: list[NDArray[np.int64]] = []
        self._row_count, self._next_line, self._unended = 0, 1, False
        buffer = np.empty(1 << 14, ROW)
        for data in self._whole_lines():
            offset = 0
            while offset < len(data):
                offset = self._read_batch(data, offset, buffer)
        self.columns = {
            name: np.concatenate([np.empty(0, COLUMNS[name]), *self._pieces.pop(name)])
            for name in _KEPT
        }

    def line_of(self, row: int) -> int:
        rows, lines = np.concatenate(self._line_jumps, axis=1)
        jump = np.searchsorted(rows, row, "right") - 1
        return int(lines[jump] + row - rows[jump])

    def _whole_lines(self) -> Iterator[bytes]:
        rest = b""
        try:
            for piece in large_file.pieces(self.path, MAX_BYTES):
                # A final CR may be half of a CRLF.
                end = (piece.rfind(b"\n") + 1) or (piece.rfind(b"\r", 0, -1) + 1)
                if end:
                    yield rest + memoryview(piece)[:end]
                rest = piece[end:] if end else rest + piece
                if len(rest) > MAX_LINE_BYTES:
                    limit = format_bytes(MAX_LINE_BYTES)
                    raise self._refusal(self._next_line, f"it is longer than the limit of {limit}")
        except large_file.CutShortError:
            self.cut_short = True
        self._unended = not rest.endswith(b"\r")
        yield rest

    def _read_batch(self, data: bytes, offset: int, buffer: NDArray[Any]) -> int:
        before = self.layout
        room = buffer if before.columns else buffer[:1]
        count, offset, lines, foreign, first_foreign = _rows.parse(
            data, offset, before.roles, before.separator.encode(), self._known_lanes, room
        )
        rows = buffer[:count]
        rows["line"] += self._next_line
        if self._unended and foreign and before.columns:
            self.damaged.add(self._next_line, _CUT)
        else:
            self.foreign.add(self._next_line + first_foreign, count=foreign)
        self._next_line += lines
        if rows["lane_id"].min(initial=0) < 0:
            self._learn_lanes(data, rows)
            self._read_the_rest(data, rows)
            rows = rows[rows["lane_id"] >= 0]
        self._keep(rows)
        return offset

    def _learn_lanes(self, data: bytes, rows: NDArray[Any]) -> None:
        """Finds the lanes that the C parser did not know, by reading one row for each key."""
        new = np.flatnonzero((rows["lane_id"] < 0) & (rows["action"] > 0))
        codes, keys = pd.factorize(rows["lane_key"][new])
        example = np.empty(len(keys), np.int64)
        example[codes] = rows["offset"][new]
        for key, offset in zip(keys.tolist(), example.tolist(), strict=True):
            if key not in self._lane_of_key:
                try:
                    row = self.layout.read(line_at(data, offset))
                except (ValueError, values.AmbiguousValueError):
                    row = None
                self._lane_of_key[key] = self._lane_id(row.lane) if row else -1
                self.period_ns = row.time[1] if row and row.time else self.period_ns
            self._known_lanes[key % len(self._known_lanes)] = key, self._lane_of_key[key]
        rows["lane_id"][new] = np.array([self._lane_of_key[key] for key in keys.tolist()])[codes]

    def _read_the_rest(self, data: bytes, rows: NDArray[Any]) -> None:
        before, lane_id = self.layout, rows["lane_id"]
        for index in np.flatnonzero(lane_id < 0).tolist():
            lane_id[index] = self._read_slowly(data, rows[index])
            if self.layout != before:  # what follows was parsed by the wrong columns
                for later in range(index + 1, len(rows)):
                    lane_id[later] = self._read_slowly(data, rows[later])
                self._lane_of_key.clear()
                self._known_lanes["lane_id"] = -1
                return

    def _read_slowly(self, data: bytes, slot: Any) -> int:
        """Parses one row in Python and returns its lane, or counts it as skipped and returns -1."""
        text, line = line_at(data, slot["offset"]), int(slot["line"])
        try:
            if header := layout.from_header(text):
                self.layout = header
                return -1
            if not self.layout.columns:
                self.layout = layout.from_row(text) or _NO_LAYOUT
            row = self.layout.read(text) if self.layout.columns else None
            if row and row.nbytes > MAX_BLOCK_BYTES and row.action != Action.FAILURE:
                raise ValueError(f"no block has {row.nbytes:,} bytes")
        except values.AmbiguousValueError as error:
            raise self._refusal(line, str(error)) from None
        except ValueError as error:
            cause = _CUT if self._unended else str(error)
            self.damaged.add(line, cause)
            return -1
        if row is None:
            if self._unended and self.layout.columns:
                self.damaged.add(line, _CUT)
            else:
                self.foreign.add(line)
            return -1
        if row.time is None:
            self.untimed.add(line)
        slot["time_ns"], self.period_ns = row.time or (-1, self.period_ns)
        slot["action"], slot["address"] = row.action, row.address
        slot["nbytes"] = min(row.nbytes, 2**63 - 1)
        return self._lane_id(row.lane)

    def _lane_id(self, lane: Lane) -> int:
        return self.lanes.setdefault(lane, len(self.lanes))

    def _keep(self, rows: NDArray[Any]) -> None:
        for name, pieces in self._pieces.items():
            pieces.append(rows[name].astype(COLUMNS[name]))
        lines = rows["line"]
        unbroken = len(lines) and lines[-1] - lines[0] == len(lines) - 1
        jumps = np.flatnonzero(np.diff(lines[:1] if unbroken else lines, prepend=-1) != 1)
        self._line_jumps.append(np.stack([self._row_count + jumps, lines[jumps]]))
        self._row_count += len(rows)
        if self._row_count > MAX_ROWS:
            raise FormatError(f"{self.path} has more than {MAX_ROWS:,} rows, which is the limit.")

    def _refusal(self, line: int, cause: str) -> FormatError:
        return FormatError(f"{self.path}, line {line:,}: {cause}.")


def line_at(data: bytes, offset: int) -> str:
    line = _LINE.match(data, offset)
    return line[0].decode(errors="replace") if line else ""
