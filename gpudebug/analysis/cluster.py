"""Which worker peaked, and in which task; and which workers died."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.findings import Finding, Severity
from gpudebug.analysis.ledger import ledger
from gpudebug.analysis.lines import lines
from gpudebug.analysis.usage import usage
from gpudebug.store.events import Action
from gpudebug.store.tables.cluster import WORKERS
from gpudebug.store.tables.memory import LANES, POOLS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_duration

LISTED = 8
NO_TASK = "(no task)"  # data that came from another worker, or from disk


def worker_peaks(trace: Trace) -> pd.DataFrame:
    """A row per worker and device, GPUs first and then by peak.

    `task` and `line` (if it is the user's) made the allocation that reached the peak, and
    `holder` is the task whose blocks made up most of it (`holder_bytes`). All are empty if the
    peak was at the start. Devices on which a worker held nothing are left out.
    """
    book, used, lanes = ledger(trace), usage(trace, "device"), trace.table(LANES)
    group_of_lane = used.group_of_pool[book.pool_of_lane]
    peak_seq = used.groups["peak_seq"].to_numpy()

    seq = np.flatnonzero(book.action == Action.ALLOCATE)
    lane, freed = book.lane_id[seq], book.partner[seq]
    peak = peak_seq[group_of_lane[lane]]
    live = (seq <= peak) & ((freed < 0) | (freed > peak))
    nbytes = np.bincount(lane[live], book.delta_bytes[seq[live]], len(lanes)).astype(np.int64)
    tasks = lanes["task"].replace("", NO_TASK).to_numpy(object)
    held = pd.DataFrame({"group_id": group_of_lane, "holder": tasks, "holder_bytes": nbytes})
    held = held[nbytes > 0].groupby(["group_id", "holder"], as_index=False).sum()
    most = held.sort_values("holder_bytes").drop_duplicates("group_id", keep="last")

    peaks = used.groups.join(most.set_index("group_id")).assign(task="", line="")
    risen = peak_seq >= 0
    peaks.loc[risen, "task"] = tasks[book.lane_id[peak_seq[risen]]]
    peaks.loc[risen, "line"] = _user_lines(trace)[book.line_id[peak_seq[risen]]]
    peaks = peaks.fillna({"holder": "", "holder_bytes": 0}).astype({"holder_bytes": "int64"})
    peaks = peaks[(peaks["worker"] != "") & (peaks["peak_bytes"] > 0)]
    peaks = peaks.assign(on_host=lambda rows: rows["device"] == "host")
    peaks = peaks.sort_values(["on_host", "peak_bytes"], ascending=[True, False], kind="stable")
    columns = ["worker", "device", "memory", "peak_bytes", "end_bytes", "task", "line"]
    return peaks[[*columns, "holder", "holder_bytes"]].reset_index(drop=True)


def findings(trace: Trace) -> list[Finding]:
    if WORKERS.name not in trace.tables:
        return []
    workers, peaks = trace.table(WORKERS), worker_peaks(trace)
    killed = workers[workers["state"] == "killed"]
    found = [_death(trace, worker, peaks) for worker in killed.head(LISTED).itertuples()]
    if len(killed) > LISTED:
        more = format_count(len(killed) - LISTED, "more worker")
        found.append(Finding(Severity.WARNING, f"{more} died."))
    return found + ([_highest(peaks, len(workers))] if len(peaks) else [])


def _highest(peaks: pd.DataFrame, worker_count: int) -> Finding:
    top = peaks.iloc[0]
    headline = (
        f"The highest peak of {format_count(worker_count, 'worker')}: "
        f"{format_bytes(top['peak_bytes'])} on worker {top['worker']} ({top['device']}), "
        + (f"{_in_task(top['task'], top['line'])}." if top["task"] else "held from the start.")
    )
    details = []
    if top["holder"] != top["task"]:
        details.append(
            f"{format_bytes(top['holder_bytes'])} of it was made {_in_task(top['holder'])}."
        )
    alike = peaks[(peaks["device"] == "host") == (top["device"] == "host")]
    if len(alike) == 1:
        return Finding(Severity.SUMMARY, headline, details)
    if len(alike) > LISTED:
        rest = alike["peak_bytes"].iloc[LISTED:]
        details.append(
            f"The {len(rest):,} not listed peaked at {format_bytes(rest.min())} "
            f"to {format_bytes(rest.max())}."
        )
    shown = alike.head(LISTED)
    table = {
        "Worker": shown["worker"],
        "Device": shown["device"],
        "Peak": shown["peak_bytes"].map(format_bytes),
        "Reached in": shown["task"],
        "Most of it from": [
            f"{holder} ({format_bytes(nbytes)})" if holder else ""
            for holder, nbytes in zip(shown["holder"], shown["holder_bytes"], strict=True)
        ],
    }
    return Finding(Severity.SUMMARY, headline, details, pd.DataFrame(table))


def _death(trace: Trace, worker: Any, peaks: pd.DataFrame) -> Finding:
    book, lanes = ledger(trace), trace.table(LANES)
    headline = f"Worker {worker.worker} ({worker.address}) died; its log is whole up to then."
    its_lanes = (trace.table(POOLS)["worker"] == worker.worker).to_numpy()[book.pool_of_lane]
    requests = np.flatnonzero(its_lanes[book.lane_id] & (book.action != Action.FREE))
    if not len(requests):
        return Finding(Severity.WARNING, headline, ["It had allocated nothing."])
    last = requests[-1]
    held = ", ".join(
        f"{format_bytes(row['end_bytes'])} on {row['device']}"
        for row in peaks[peaks["worker"] == worker.worker].to_dict("records")
    )
    task, line = lanes["task"].iloc[book.lane_id[last]], _user_lines(trace)[book.line_id[last]]
    detail = (
        f"It held {held or 'nothing'}. "
        f"Its last request, {format_duration(book.time_ns[last])} into the run, "
        f"was for {format_bytes(trace.events.take('nbytes', [last])[0])} "
        f"{_in_task(task, line)}."
    )
    return Finding(Severity.WARNING, headline, [detail])


def _user_lines(trace: Trace) -> NDArray[Any]:
    """Labels by line id. A line inside Dask, whose source is not saved, says less than the task."""
    table = lines(trace).table
    return table["label"].where(table["source"] != "", "").to_numpy(object)


def _in_task(task: str, line: str = "") -> str:
    place = "outside any task" if task in ("", NO_TASK) else f"in task {task}"
    return f"{place}, {line}" if line else place
