"""Which worker peaked, and in which task; and which workers died."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines
from gpudebug.analysis.memory.usage import usage
from gpudebug.store.events import Action
from gpudebug.store.tables.cluster import WORKERS
from gpudebug.store.tables.memory import LANES, POOLS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_count, format_duration

LISTED = 8
NO_TASK = "(no task)"  # data that came from another worker, or from disk


def worker_peaks(trace: Trace) -> pd.DataFrame:
    """A row per worker and device that held anything, GPUs first and then by peak.

    `task` made most of what was live at the peak (`task_bytes`), mostly on `line` if that is the
    user's. `last_task` made the newest of those blocks. All are empty for a peak at the start.
    """
    book, used, lanes = ledger(trace), usage(trace, "device"), trace.table(LANES)
    group_of_lane = used.group_of_pool[book.pool_of_lane]
    seq = np.flatnonzero(book.action == Action.ALLOCATE)
    peak = used.groups["peak_seq"].to_numpy()[group_of_lane[book.lane_id[seq]]]
    freed = book.partner[seq]
    seq = seq[(seq <= peak) & ((freed < 0) | (freed > peak))]

    live = {"lane_id": book.lane_id[seq], "line_id": book.line_id[seq], "seq": seq}
    held = pd.DataFrame(live | {"task_bytes": book.delta_bytes[seq]})
    held = held.groupby(["lane_id", "line_id"], as_index=False).agg(
        {"task_bytes": "sum", "seq": "max"}
    )
    held = held.assign(
        group_id=group_of_lane[held["lane_id"]],
        task=lanes["task"].replace("", NO_TASK).to_numpy(object)[held["lane_id"]],
        line=_user_lines(trace)[held["line_id"]],
    )
    by_line = held.groupby(["group_id", "task", "line"], as_index=False)[["task_bytes"]].sum()
    by_task = by_line.sort_values("task_bytes").groupby(["group_id", "task"], as_index=False)
    totals = by_task.agg({"task_bytes": "sum", "line": "last"}).sort_values("task_bytes")
    # Dask's own small buffers are often the last added to a peak, but are not its cause.
    newest = held[held["task"] != NO_TASK].sort_values("seq").groupby("group_id")["task"].last()

    peaks = used.groups.join(totals.groupby("group_id").last()).assign(last_task=newest)
    peaks = peaks[(peaks["worker"] != "") & (peaks["peak_bytes"] > 0)]
    texts = ["task", "line", "last_task"]
    peaks = peaks.astype(dict.fromkeys(texts, object)).assign(on_host=peaks["device"] == "host")
    peaks = peaks.assign(
        task_bytes=peaks["task_bytes"].fillna(0).astype("int64"),
        **{name: peaks[name].where(peaks[name].notna(), "") for name in texts},
    )
    peaks = peaks.sort_values(["on_host", "peak_bytes"], ascending=[True, False], kind="stable")
    columns = ["worker", "device", "memory", "peak_bytes", "end_bytes", "task_bytes", *texts]
    return peaks[columns].reset_index(drop=True)


def findings(trace: Trace) -> list[Finding]:
    if WORKERS.name not in trace.tables:
        return []
    workers, peaks = trace.table(WORKERS), worker_peaks(trace)
    killed = workers[workers["state"] == "killed"]
    found = [_death(trace, worker, peaks) for worker in killed.head(LISTED).itertuples()]
    if len(killed) > LISTED:
        more = format_count(len(killed) - LISTED, "more worker")
        found.append(Finding(Severity.WARNING, Kind.CRASH, f"{more} died."))
    return found + ([_highest(trace, peaks, len(workers))] if len(peaks) else [])


def _highest(trace: Trace, peaks: pd.DataFrame, worker_count: int) -> Finding:
    top = peaks.iloc[0]
    made = f"{format_bytes(top['task_bytes'])} of it made {_in_task(top['task'], top['line'])}"
    headline = (
        f"The highest peak of {format_count(worker_count, 'worker')}: "
        f"{format_bytes(top['peak_bytes'])} on worker {top['worker']} ({top['device']}), "
        f"{made if top['task'] else 'held from the start'}."
    )
    filename, lineno = _place_of(trace, top["line"])
    details = []
    if top["last_task"] not in ("", top["task"]):
        details.append(f"Task {top['last_task']} was the last to add to it.")
    alike = peaks[(peaks["device"] == "host") == (top["device"] == "host")]
    if len(alike) == 1:
        return Finding(
            Severity.SUMMARY, Kind.MEMORY, headline, details, filename=filename, lineno=lineno
        )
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
        "Most of it from": [
            f"{task} ({format_bytes(nbytes)})" if task else ""
            for task, nbytes in zip(shown["task"], shown["task_bytes"], strict=True)
        ],
        "Last added to by": shown["last_task"],
    }
    return Finding(
        Severity.SUMMARY,
        Kind.MEMORY,
        headline,
        details,
        pd.DataFrame(table),
        filename=filename,
        lineno=lineno,
    )


def _death(trace: Trace, worker: Any, peaks: pd.DataFrame) -> Finding:
    book, lanes = ledger(trace), trace.table(LANES)
    headline = f"Worker {worker.worker} ({worker.address}) died; its log is whole up to then."
    its_lanes = (trace.table(POOLS)["worker"] == worker.worker).to_numpy()[book.pool_of_lane]
    requests = np.flatnonzero(its_lanes[book.lane_id] & (book.action != Action.FREE))
    if not len(requests):
        return Finding(Severity.WARNING, Kind.CRASH, headline, ["It had allocated nothing."])
    last = requests[-1]
    held = ", ".join(
        f"{format_bytes(row['end_bytes'])} on {row['device']}"
        for row in peaks[peaks["worker"] == worker.worker].to_dict("records")
    )
    task, line = lanes["task"].iloc[book.lane_id[last]], _user_lines(trace)[book.line_id[last]]
    filename, lineno = _place_of(trace, line)
    detail = (
        f"It held {held or 'nothing'}. "
        f"Its last request, {format_duration(book.time_ns[last])} into the run, "
        f"was for {format_bytes(trace.events.take('nbytes', [last])[0])} "
        f"{_in_task(task, line)}."
    )
    return Finding(
        Severity.WARNING, Kind.CRASH, headline, [detail], filename=filename, lineno=lineno
    )


def _user_lines(trace: Trace) -> NDArray[Any]:
    """Labels by line id. Lines inside Dask get none, because the task's name says more."""
    table = lines(trace).table
    return table["label"].where(table["source"] != "", "").to_numpy(object)


def _place_of(trace: Trace, label: str) -> tuple[str, int]:
    """The file and line number behind one of `_user_lines`."""
    if not label:
        return "", 0
    table = lines(trace).table
    line = table[table["label"] == label].iloc[0]
    return line["filename"], line["lineno"]


def _in_task(task: str, line: str = "") -> str:
    place = "outside any task" if task in ("", NO_TASK) else f"in task {task}"
    return f"{place}, {line}" if line else place
