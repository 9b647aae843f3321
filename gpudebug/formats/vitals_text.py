"""Reads the `[TORCH_VITAL]` lines in a captured stdout.

The file is read as UTF-8. Other output, a prefix on the line and tabs turned into spaces are fine.
Values are strings, of which only the first line is read, and `time_ns` only counts the lines.
"""

import csv
import re
from functools import partial
from pathlib import Path
from typing import Any

from gpudebug.errors import FormatError
from gpudebug.formats import large_file
from gpudebug.store.tables.context import NOTES
from gpudebug.store.tables.vitals import VITALS
from gpudebug.store.trace import Trace

DESCRIPTION = "output with a [TORCH_VITAL] line within 32 MiB of its start or its end"
MARK = "[TORCH_VITAL]"
MAX_BYTES = 16 << 30
MAX_LINE_CHARACTERS = 16 << 20  # a longer line is read as several
MAX_VITALS = 1_000_000
_SEARCHED_BYTES = 32 << 20
_FILTER = "Keep only the lines that you need, with grep."
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")

# As written, two tabs and a space precede the value. A terminal makes spaces of the tabs, and an
# editor strips them from a line whose value is empty.
_LINE = re.compile(r"([^\t]*?)\t+ ?(.*)|(.*?) {2,}(.*)|(\S+) ?(.*)")
# A spreadsheet makes three cells of the line, the middle one empty, and may save them as CSV.
_CELLS = re.compile(r'(?:(?!  )[^\t])*?(?:"?([,;])(?:"")?\1|\t(?:"")?\t")')


def claims(path: Path, head: bytes) -> bool:
    """Searches the end too, because the lines are printed when a process exits."""
    if not head:
        return False
    with path.open("rb") as file:
        start = file.read(_SEARCHED_BYTES)
        file.seek(max(0, path.stat().st_size - _SEARCHED_BYTES - len(MARK)))
        return MARK.encode() in start or MARK.encode() in file.read(_SEARCHED_BYTES + len(MARK))


def read(path: Path) -> Trace:
    large_file.check_size(path, MAX_BYTES, _FILTER)
    rows: list[dict[str, Any]] = []
    unreadable: list[int] = []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
            if MARK not in line:
                continue
            if len(rows) + len(unreadable) == MAX_VITALS:
                raise FormatError(
                    f"{path} has more than {MAX_VITALS:,} vitals, which is the limit. {_FILTER}"
                )
            if row := parse_line(line):
                rows.append(row | {"time_ns": len(rows)})
            else:
                unreadable.append(number)
    if not rows:
        raise FormatError(
            f"{path} has no vital: no line with {MARK} goes on with name.attr and a value. "
            "Load the output of a run with TORCH_VITAL=1."
        )
    notes = []
    if unreadable:
        more = f" and {len(unreadable) - 1:,} more" if unreadable[1:] else ""
        text = f"Skipped line {unreadable[0]:,}{more}: {MARK} with no name.attr after it."
        notes.append({"kind": "dropped", "text": text})
    meta = {"origin": "vitals", "title": path.name, "status": "ok", "timed": False}
    return Trace(meta, tables={VITALS.name: VITALS.build(rows), NOTES.name: NOTES.build(notes)})


def parse_line(line: str) -> dict[str, Any] | None:
    """A row of the vitals table. Both names may hold dots; the split is at the first."""
    text = plain(line.partition(MARK)[2]).lstrip().rstrip("\r\n")
    match = _LINE.fullmatch(_from_cells(text))
    if not match:
        return None
    key, value = (group for group in match.groups() if group is not None)
    name, dot, attr = key.rstrip().partition(".")
    if not dot or "\\t" in key:  # a string literal that holds such a line, as in a notebook file
        return None
    return {"name": name, "attr": attr, "value": value, "type": "str"}


def plain(text: str) -> str:
    """The text without terminal colours, or the no-break spaces of a copy from a web page."""
    return _COLOUR.sub("", text).replace("\xa0", " ")


def _from_cells(text: str) -> str:
    """The line as it was before a spreadsheet saved it, if one did."""
    if not (cells := _CELLS.match(text)) or len(text) > csv.field_size_limit():
        return text
    key, _, *values = next(csv.reader([text], delimiter=cells[1] or "\t"))
    return key.removesuffix('"') + "\t\t" + "\t".join(values).rstrip("\t")
