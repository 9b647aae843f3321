"""The findings about running out of memory, and about memory on other GPUs and streams."""

import numpy as np
import pandas as pd

from gpudebug.analysis.diagnosis import balance
from gpudebug.analysis.diagnosis.causes import MIN_SHARE, cause, limit_room, live_lines
from gpudebug.analysis.diagnosis.checks import final_check
from gpudebug.analysis.diagnosis.failures import Failure, failures
from gpudebug.analysis.diagnosis.holders import place, printable
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import NO_LINE, lines
from gpudebug.analysis.memory.usage import usage
from gpudebug.analysis.roles import answer as roles
from gpudebug.store.events import Action
from gpudebug.store.schema import records
from gpudebug.store.tables.memory import POOLS
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes

LISTED = 6


def findings(trace: Trace) -> list[Finding]:
    verdicts = [_verdict(trace, failure) for failure in failures(trace)]
    return verdicts + _first_touches(trace) + ([] if verdicts else _idle_streams(trace))


def _verdict(trace: Trace, failure: Failure) -> Finding:
    found = cause(trace, failure)
    details = [found.text, *roles.details_at(trace, failure)]
    if failure.seq is None:
        details.append("No traced allocator saw the request; this was measured after the error.")
    if nbytes := _temporary_bytes(trace, failure):
        details.append(
            f"The line's own temporary arrays held {format_bytes(nbytes)} at that moment."
        )
    if failure.check and not failure.check.row.searched:
        details.append("Too little memory was left to look for the holders.")
    if failure.count > 1:
        rest = "the code survived the earlier ones" if failure.fatal else "this was the first"
        details.append(f"{failure.count:,} requests failed here; {rest}.")
    if failure.retried and not failure.fatal:
        details.append("A later request of this size succeeded.")
    for sheet in failure.check.sheets.values() if failure.check else ():
        if sheet.device != "host" and failure.device in (sheet.device, ""):
            details += balance.describe(sheet)
    table = _live_table(trace, failure) if found.about_holders else None
    severity = Severity.ERROR if failure.fatal else Severity.WARNING
    return Finding(
        severity,
        Kind.OUT_OF_MEMORY,
        _headline(trace, failure),
        details,
        table,
        found.next_step,
        filename=failure.filename,
        lineno=failure.lineno,
        call_id=_failed_call_id(trace, failure),
    )


def _temporary_bytes(trace: Trace, failure: Failure) -> int:
    """What the failing line had allocated, and the error freed at once. No variable holds it."""
    if failure.seq is None or not failure.fatal or not failure.filename:
        return 0
    book, after = ledger(trace), slice(failure.seq + 1, None)
    own = book.line_id[after] == book.line_id[failure.seq]
    own &= (book.action[after] == Action.FREE) & (book.partner[after] < failure.seq)
    own &= book.pool_of_lane[book.lane_id[after]] == book.pool_of_lane[book.lane_id[failure.seq]]
    nbytes = -int(book.delta_bytes[after][own].sum())
    return nbytes if nbytes >= MIN_SHARE * failure.live_bytes else 0


def _failed_call_id(trace: Trace, failure: Failure) -> int | None:
    if failure.seq is None:
        return None
    call_id = int(trace.events.take("call_id", [failure.seq])[0])
    return call_id if call_id >= 0 else None


def _headline(trace: Trace, failure: Failure) -> str:
    where = ""
    if failure.filename:
        where = f" on {place(failure.filename, failure.lineno, trace.meta.get('filename', ''))}"
    if failure.task:
        where += f" in task {failure.task}"
    if failure.worker:
        where += f" on worker {failure.worker}"
    what = {"host": "host ", "pinned": "pinned ", "managed": "managed "}.get(failure.memory, "")
    start = f"Out of {what}memory{where}"
    if not failure.fatal:
        start += ", which the code caught and survived"
    if failure.requested_bytes is None:
        return f"{start}."
    facts = [f"asked for {format_bytes(failure.requested_bytes)}"]
    room, free = limit_room(failure), failure.free_bytes
    if room is not None and (free is None or room < free or failure.pool.preallocated):
        limit = format_bytes(failure.pool.limit_bytes)
        facts.append(f"{format_bytes(room)} free under a limit of {limit}")
    elif free is not None:
        facts.append(f"{format_bytes(free)} free")
    if not failure.sheet and failure.pool is not None and failure.pool.counted:
        facts.append(
            f"{format_bytes(failure.pool.reserved_bytes - failure.pool.used_bytes)} cached"
        )
    gpus = set(usage(trace).groups["device"]) - {"host"}
    which = f" on {failure.device}" if failure.device in gpus and len(gpus) > 1 else ""
    return f"{start}: {', '.join(facts)}{which}."


def _live_table(trace: Trace, failure: Failure) -> pd.DataFrame | None:
    cell = trace.meta.get("filename", "")
    if len(holders := failure.holders):
        return printable(holders, cell, LISTED)
    live = live_lines(trace, failure).head(LISTED)
    if (live["filename"] == "").all():
        return None
    sizes = live["nbytes"].map(format_bytes)
    table = pd.DataFrame({"Size": sizes, "Made at": live["label"], "Source": live["source"]})
    return table.loc[:, table.ne("").any()]


def _first_touches(trace: Trace) -> list[Finding]:
    """Names the line that first used each further GPU, since any use costs a CUDA context."""
    gpus = {pool.device for pool in trace.rows(POOLS)} - {"host"}
    if trace.meta.get("origin") != "capture" or len(gpus) < 2:
        return []
    book, pools, groups = ledger(trace), trace.table(POOLS), usage(trace, "device").groups
    groups = groups[(groups["worker"] == "") & (groups["device"] != "host")]
    totals = groups.groupby("device", sort=False)[["start_bytes", "peak_bytes"]].sum()
    if len(totals) < 2:
        return []
    sentences = []
    for device in totals.index[(totals["start_bytes"] == 0) & (totals["peak_bytes"] > 0)]:
        own = ((pools["device"] == device) & (pools["worker"] == "")).to_numpy()
        first = np.argmax(own[book.pool_of_lane][book.lane_id] & (book.action == Action.ALLOCATE))
        if (line_id := book.line_id[first]) != NO_LINE:
            line = lines(trace).table.iloc[line_id]
            where = place(line["filename"], line["lineno"], trace.meta.get("filename", ""))
            peak = format_bytes(totals["peak_bytes"][device])
            sentences.append(f"{where} first touched {device} (peak {peak})")
    headline = f"{len(totals)} GPUs are in use: {'; '.join(sentences)}."
    return [Finding(Severity.REMARK, Kind.MEMORY, headline)] if sentences else []


def _idle_streams(trace: Trace) -> list[Finding]:
    """Reports pools whose streams' separate caches add up to more than was ever in use."""
    if (check := final_check(trace)) is None or not check.pools["other_streams"].any():
        return []
    peaks = usage(trace).groups.query("worker == ''")
    peak_of = peaks.groupby(["device", "allocator"])["peak_bytes"].max()
    return [
        Finding(
            Severity.REMARK,
            Kind.MEMORY,
            f"{pool.device}: {balance.other_streams(pool)}, more than was ever in use.",
            ["A stream reuses only its own blocks, and they stay when it is destroyed."],
            next_step="reuse a few streams; free_all_blocks() on the pool returns these blocks",
        )
        for pool in records(check.pools)
        if pool.other_streams > 1
        and pool.other_stream_bytes > peak_of.get((pool.device, pool.allocator), 0)
    ]
