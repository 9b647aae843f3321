"""What the report says about transfers: their totals, or a warning about a loop that waits."""

from typing import Any

import pandas as pd

from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.lines import lines
from gpudebug.analysis.next_steps import on_recording
from gpudebug.analysis.overview import shorten_source
from gpudebug.analysis.transfers.loops import MIN_REPEATS, advice, in_loops
from gpudebug.analysis.transfers.table import (
    SUMS,
    TITLES,
    describe_all,
    has_transfers,
    transfer_rows,
)
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_duration

MIN_SHARE = 0.1  # of the code's time
MIN_WAIT_NS = 2e6
NOTABLE_BYTES, NOTABLE_NS = 1 << 20, 100e6  # for a note about only a few transfers
MAX_ROWS = 5
# A wait that is this much longer than a round trip and its bytes explain is the GPU's own work.
ROUND_TRIP_NS, BUS_BYTES_PER_NS = 20e3, 1
WORKING_FACTOR = 10
LONG_WAIT_NS = 10e6


def findings(trace: Trace) -> list[Finding]:
    if not has_transfers(trace):
        return []
    rows = transfer_rows(trace)
    end_ns = max(trace.meta.get("duration_ns", 0), int(rows["end_time_ns"].max()))
    took_ns = max(end_ns - trace.meta.get("ready_ns", 0), 1)
    loops = in_loops(trace, rows)
    by_worker = loops.groupby("worker")["steady_ns"].sum()
    if by_worker.max() >= max(MIN_SHARE * took_ns, MIN_WAIT_NS):
        return [_slow_loop(trace, loops[loops["worker"] == by_worker.idxmax()], took_ns)]
    count, nbytes, wait_ns = rows[SUMS].sum()
    is_notable = count >= MIN_REPEATS or nbytes >= NOTABLE_BYTES or wait_ns >= NOTABLE_NS
    return [_totals(trace, rows)] if is_notable else []


def _totals(trace: Trace, rows: pd.DataFrame) -> Finding:
    longest: Any = rows.groupby("line_id")["wait_ns"].sum().idxmax()
    line = lines(trace).table.iloc[int(longest)]
    where = "at" if rows["line_id"].nunique() == 1 else "longest at"
    blocked = format_duration(rows["wait_ns"].sum())
    blocked += f", {where} {line['label']}" if line["filename"] else ""
    headline = f"Transfers: {describe_all(rows)}; blocked for {blocked}; see transfers."
    return Finding(
        Severity.REMARK, Kind.TRANSFER, headline, filename=line["filename"], lineno=line["lineno"]
    )


def _slow_loop(trace: Trace, loops: pd.DataFrame, took_ns: int) -> Finding:
    worst = loops[loops["line_id"] == loops.groupby("line_id")["steady_ns"].sum().idxmax()]
    line = lines(trace).table.iloc[int(worst["line_id"].iloc[0])]
    worker = worst["worker"].iloc[0]
    headline = (
        f"{f'On worker {worker}, ' if worker else ''}{line['label']} made {describe_all(worst)} "
        f"in a loop, and was blocked for {_share(worst['wait_ns'].sum(), took_ns)}."
    )
    details = [f"    {line['source']}"] if line["source"] else []
    table = _table(trace, loops) if len(loops) > len(worst) else None
    count, nbytes, wait_ns = (int(loops[name].sum()) for name in SUMS)
    if table is not None:
        details = [f"All lines in loops were blocked for {_share(wait_ns, took_ns)}."]
    severity, step = Severity.WARNING, advice(worst, loops, line["source"])
    moving_ns = count * ROUND_TRIP_NS + nbytes / BUS_BYTES_PER_NS
    if WORKING_FACTOR * moving_ns < wait_ns <= took_ns:
        # The GPU can only have been idle while the host was not waiting for it.
        gain_ns = took_ns - wait_ns + moving_ns
        details.append(
            "Waits this long are mostly for the GPU's own work, which stays. "
            f"Without them the code would save at most about {format_duration(gain_ns)}."
        )
        if gain_ns < MIN_SHARE * took_ns and wait_ns >= count * LONG_WAIT_NS:
            severity, step = Severity.REMARK, on_recording("transfers", "lists them by line")
    where = {"filename": line["filename"], "lineno": line["lineno"]}
    return Finding(severity, Kind.TRANSFER, headline, details, table, step, **where)


def _share(wait_ns: int, took_ns: int) -> str:
    waited, took = format_duration(wait_ns), format_duration(took_ns)
    if wait_ns > took_ns:
        return f"{waited} over several threads, in a run of {took}"
    return f"{waited}, {wait_ns / took_ns:.0%} of the run's {took}"


def _table(trace: Trace, loops: pd.DataFrame) -> pd.DataFrame:
    rows = loops.groupby(["line_id", "kind"])[SUMS].sum().reset_index()
    rows = rows.nlargest(MAX_ROWS, "wait_ns").join(lines(trace).table, on="line_id")
    return pd.DataFrame(
        {
            "Blocked": rows["wait_ns"].map(format_duration),
            "Count": rows["count"].map("{:,}".format),
            "Kind": rows["kind"].map(TITLES),
            "Copied": rows["nbytes"].map(lambda nbytes: format_bytes(nbytes) if nbytes else ""),
            "Line": rows["label"],
            "Source": rows["source"].map(shorten_source),
        }
    )
