"""The transfers of each source line."""

import pandas as pd

from gpudebug.analysis.diagnosis.holders import in_words
from gpudebug.analysis.memory.lines import lines
from gpudebug.errors import FormatError
from gpudebug.store.tables.memory import STACKS
from gpudebug.store.tables.transfers import KINDS, TRANSFERS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count

SUMS = ["count", "nbytes", "wait_ns"]
TITLES = {"to_host": "to host", "to_device": "to GPU", "wait": "waits"}


def has_transfers(trace: Trace) -> bool:
    return TRANSFERS.name in trace.tables and not transfer_rows(trace).empty


def transfer_rows(trace: Trace) -> pd.DataFrame:
    """The rows of TRANSFERS in order of time, each with its `line_id`. They are shared."""
    return trace.derived(_placed)


def transfers_table(trace: Trace) -> pd.DataFrame:
    sums = transfer_rows(trace).groupby(["worker", "line_id", "kind"], as_index=False)[SUMS].sum()
    rows = sums.join(lines(trace).table, on="line_id")
    rows = rows.sort_values("wait_ns", ascending=False, kind="stable", ignore_index=True)
    return rows[["worker", "filename", "lineno", "source", "kind", *SUMS]]


def describe(kind: str, count: int, nbytes: int) -> str:
    """Such as "3 copies to the host (24 B)"."""
    if kind == "wait":
        return format_count(count, "wait")
    where = "host" if kind == "to_host" else "GPU"
    return f"{format_count(count, 'copy', 'copies')} to the {where} ({format_bytes(nbytes)})"


def describe_all(rows: pd.DataFrame) -> str:
    """The totals of each kind among these rows, as a phrase."""
    sums = rows.groupby("kind")[["count", "nbytes"]].sum()
    return in_words([describe(kind, *sums.loc[kind]) for kind in KINDS if kind in sums.index])


def _placed(trace: Trace) -> pd.DataFrame:
    rows = trace.table(TRANSFERS)
    rows = rows[rows["kind"].isin(KINDS)].sort_values("time_ns", kind="stable", ignore_index=True)
    known = rows["stack_id"].between(-1, len(trace.table(STACKS)) - 1)
    if not known.all() or (rows[[*SUMS, "longest_ns"]] < 0).any(axis=None):
        raise FormatError("The recording is damaged: a transfer has an impossible stack or size.")
    return rows.assign(line_id=lines(trace).of_stack[rows["stack_id"].to_numpy()])
