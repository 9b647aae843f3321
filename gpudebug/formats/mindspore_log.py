"""Reads MindSpore's logs, and gpudebug's own, which share their layout.

The layouts are:

    [LEVEL] SUB(pid,process):TIME [file:line] function] text          C++ in 2020, and gpudebug
    [LEVEL] SUB(pid,thread,process):TIME [file:line] function] text   later C++
    [LEVEL] ME(pid:thread,process):TIME [file:line] text              Python

The file is read as UTF-8, and colours are ignored. Text above the first record is skipped. Rows
keep the file's order, and `time_ns` counts from the earliest. CRITICAL ranks with EXCEPTION.
Reading takes about three times the file's size in memory.
"""

import functools
import io
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpudebug.errors import FormatError
from gpudebug.formats import large_file, vitals_text
from gpudebug.store.tables.logs import LOGS, SEVERITY
from gpudebug.store.tables.vitals import VITALS
from gpudebug.store.trace import Trace

DESCRIPTION = "MindSpore logs"
MAX_BYTES = 2 << 30
_RECORDS_PER_BATCH = 10_000  # as Python objects, records take many times their size
_CUT = "Cut out the part that you need, with grep or tail."

# Not anchored: launchers and log collectors put a rank or a time in front.
_HEADER = re.compile(
    rf"\[(?P<level>{'|'.join(SEVERITY)})\] +(?P<submodule>[\w.]+)"
    r"\((?P<pid>\d{1,18})(?::(?P<thread>\d{1,19}))?,(?:(?P<hex_thread>[0-9a-f]{1,16}),)?.{0,256}?\):"
    r"(?P<second>\d{4}-\d\d-\d\d-\d\d:\d\d:\d\d)\.(?P<milli>\d{0,3})\.(?P<micro>\d{0,4}) +"
    r"\[(?P<filename>.{0,4096}?):(?P<lineno>\d{1,18})\] ?"
)
_FUNCTION = re.compile(r"(.*?)\](?: |$)")


def claims(path: Path, head: bytes) -> bool:
    return bool(_HEADER.search(vitals_text.plain(head.decode("utf-8", "replace"))))


def read(path: Path) -> Trace:
    large_file.check_size(path, MAX_BYTES, _CUT)
    vitals: list[dict[str, Any]] = []
    records, batches = _records(path, vitals), []
    while batch := list(islice(records, _RECORDS_PER_BATCH)):
        batches.append(LOGS.build(batch))
    if not batches:
        raise FormatError(f"{path} has no line that starts a MindSpore log record.")
    logs = pa.concat_tables(batches)
    times = logs["time_ns"].to_numpy()
    started_ns, duration_ns = int(times.min()), int(times.max() - times.min())
    position = logs.column_names.index("time_ns")
    meta = {"origin": "mindspore log", "title": path.name, "status": "ok"}
    tables = {
        LOGS.name: logs.set_column(position, "time_ns", pa.array(times - started_ns)),
        VITALS.name: VITALS.build([vital | {"time_ns": duration_ns} for vital in vitals]),
    }
    return Trace(meta | {"started_ns": started_ns, "duration_ns": duration_ns}, tables=tables)


def _records(path: Path, vitals: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Rows with Unix time. The lines among them that are vitals go to `vitals`."""
    record, message = None, io.StringIO()
    longest = vitals_text.MAX_LINE_CHARACTERS
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, raw in enumerate(iter(functools.partial(file.readline, longest + 1), ""), 1):
            if len(raw) > longest:
                raise FormatError(
                    f"{path} line {number} is longer than the limit of {longest:,} characters. "
                    + _CUT
                )
            line = vitals_text.plain(raw.rstrip("\n"))
            if header := _HEADER.search(line):
                if record:
                    yield record | {"message": message.getvalue().rstrip()}
                record, text = _record(header, f"{path} line {number}")
                message = io.StringIO()
                message.write(text)
            elif vitals_text.MARK in line and (vital := vitals_text.parse_line(line)):
                vitals.append(vital)
            elif record:
                message.write("\n" + line)
    if record:
        yield record | {"message": message.getvalue().rstrip()}


def _record(header: re.Match[str], place: str) -> tuple[dict[str, Any], str]:
    """A row, with Unix time, and the first line of its message."""
    text, function = header.string[header.end() :], ""
    from_python = header["thread"] is not None  # that writer names no function
    if not from_python and (named := _FUNCTION.match(text)):
        text, function = text[named.end() :], named[1]
    # The Python writer cuts the unpadded microseconds after three digits: 5,000 is ".500.0".
    microseconds = int(header["milli"] + header["micro"] or 0)
    try:
        time_ns = _unix_seconds(header["second"]) * 10**9 + microseconds * 1000
    except ValueError:
        raise FormatError(
            f"{place}: {header['second']} is not a time. Correct or remove that line."
        ) from None
    record = {
        "time_ns": time_ns,
        "level": header["level"],
        "submodule": header["submodule"],
        "filename": header["filename"],
        "lineno": int(header["lineno"]),
        "function": function,
        "pid": int(header["pid"]),
        "thread": int(header["thread"]) if from_python else int(header["hex_thread"] or "0", 16),
    }
    return record, text


@functools.lru_cache(maxsize=64)
def _unix_seconds(local_time: str) -> int:
    seconds = int(datetime.strptime(local_time, "%Y-%m-%d-%H:%M:%S").timestamp())
    if not 0 <= seconds < 2**63 // 10**9:
        raise ValueError(local_time)
    return seconds
