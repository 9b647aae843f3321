"""What `%gpu_holders` prints: each GPU's balance sheet, and who holds the buffers."""

from collections.abc import Iterable

from gpudebug import libraries
from gpudebug.analysis.diagnosis import advice, balance
from gpudebug.analysis.diagnosis.holders import (
    grouped,
    printable,
    stale_sentences,
    trifling_bytes,
)
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.origins import Source
from gpudebug.analysis.next_steps import Reader
from gpudebug.heap import search, states
from gpudebug.store.tables.diagnosis import DEVICE_STATES, POOL_STATES
from gpudebug.units import format_bytes, format_count
from gpudebug.views.text import finding_text


def holders_text(traces: Iterable[Source], limit: int) -> str:
    with search.collector_paused():
        survey = search.survey(traces)
        sheets = current_sheets(survey)
        paragraphs = [line for sheet in sheets for line in balance.describe(sheet)]
        idle = any(
            nbytes
            for sheet in sheets
            for name, nbytes in sheet.unused.items()
            if not libraries.named(name).never_shrinks
        )
        return "\n".join([*paragraphs, finding_text(_listing(survey, idle, limit))])


def current_sheets(survey: search.Survey) -> list[balance.Sheet]:
    devices = states.device_states({pool["device"] for pool in survey.pools})
    return balance.sheets(
        DEVICE_STATES.frame(DEVICE_STATES.build(devices)),
        POOL_STATES.frame(POOL_STATES.build(survey.pools)),
    )


def _listing(survey: search.Survey, has_idle_blocks: bool, limit: int) -> Finding:
    buffers = survey.buffers
    stale = buffers[buffers["releasable"]]
    step = advice.release(int(stale["nbytes"].sum()), survey.ends_debug).word(
        Reader(has_magics=True)
    )
    trifle = trifling_bytes(buffers)
    if stale["nbytes"].sum() <= trifle:
        step = "%gpu_release (returns idle pool blocks)" if has_idle_blocks else ""
    if buffers.empty:
        return Finding(Severity.REMARK, Kind.MEMORY, "No arrays are alive.", next_step=step)
    totals = buffers.groupby("device")["nbytes"].sum()
    where = ", ".join(f"{format_bytes(nbytes)} on {device}" for device, nbytes in totals.items())
    headline = f"{format_count(len(buffers), 'live buffer')}: {where}."
    rows = grouped(buffers)
    table = printable(rows, limit=limit, kinds=True)
    return Finding(
        Severity.REMARK, Kind.MEMORY, headline, stale_sentences(stale, trifle=trifle), table, step
    )
