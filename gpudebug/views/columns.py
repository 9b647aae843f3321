"""How log records, calls and tensors are shown, in the widget's tabs and on the HTML page.

A tab shows the picked row in full beside its table. The page cannot, so its rows say more.
"""

import pandas as pd

from gpudebug.analysis.logs import severities
from gpudebug.units import format_bytes, format_duration
from gpudebug.views.paging import Column


def shown_logs(records: pd.DataFrame) -> pd.DataFrame:
    """With the tint of each row, and levels that sort by their severity."""
    ranks = severities(records)
    levels = records["level"][ranks.sort_values(kind="stable").index].unique()
    return records.assign(
        tone=ranks.map({0: "muted", 1: "", 2: "warning"}).fillna("error"),
        level=pd.Categorical(records["level"], pd.Index(levels), ordered=True),
    )


def tensor_name(io: str, slot: int, name: str) -> str:
    """`input weights`. A dump has only numbers, and a result has no name until it is assigned."""
    return f"{io} {name or slot}"


def _first_line(message: str) -> str:
    line, _, rest = message.partition("\n")
    return line[:300] + (" …" if rest or len(line) > 300 else "")


_TIME = Column("time_ns", "Time", format_duration)
_FILE_AND_LINE = [
    Column("filename", "File", style="muted"),
    Column("lineno", "Line", style="muted"),
]
_LOG_RECORD = [
    _TIME,
    Column("worker", "Worker"),
    Column("level", "Level"),
    Column("submodule", "Submodule"),
]

TAB_LOG_COLUMNS = [
    *_LOG_RECORD,
    Column("place", "Place", style="muted"),
    Column("message", "Message", _first_line, style="wide"),
]
PAGE_LOG_COLUMNS = [*_LOG_RECORD, *_FILE_AND_LINE, Column("message", "Message", style="wide wrap")]

TAB_CALL_COLUMNS = [
    Column("call_id", "Call", style="muted"),
    Column("place", "Line", style="muted"),
    Column("code", "Code", style="wide code"),
    Column("result", "Result"),
    Column("duration_ns", "Time", format_duration),
    Column("allocated_bytes", "Allocated", lambda nbytes: format_bytes(nbytes) if nbytes else ""),
]
PAGE_CALL_COLUMNS = [
    Column("call_id", "Call"),
    _TIME,
    Column("op", "Operation"),
    *_FILE_AND_LINE,
    Column("code", "Replay code", style="code wide"),
]
