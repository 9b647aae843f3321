"""The calls table, with each call's line of replay code."""

from dataclasses import dataclass

import pandas as pd

from gpudebug.analysis import calls
from gpudebug.replay.generate import generate
from gpudebug.replay.program import Line
from gpudebug.replay.scenario import Scenario, find_failure
from gpudebug.replay.sources import Sources
from gpudebug.store.calls import read_calls
from gpudebug.store.trace import Trace


@dataclass(frozen=True, eq=False)
class Listing:
    """The replay of every call, without its set-up and its final check."""

    lines: list[Line]
    line_of_call: dict[int, int]


def listing(trace: Trace) -> Listing:
    return trace.derived(_listing)


def calls_table(trace: Trace) -> pd.DataFrame:
    table = calls.calls_table(trace).copy()
    code = listing(trace)
    lines = [code.lines[code.line_of_call[call_id]].code for call_id in table["call_id"].tolist()]
    position = table.columns.tolist().index("op") + 1
    table.insert(position, "code", pd.Series(lines, index=table.index, dtype="str"))
    return table


def _listing(trace: Trace) -> Listing:
    log = read_calls(trace)
    scenario = Scenario(log, find_failure(log, trace.meta))
    program = generate(scenario, Sources(trace), line_per_call=True)
    lines, blank = [], Line("")
    for group in program.groups:
        lines += group
        lines.append(blank)
    numbers = range(len(lines) - 1, -1, -1)  # backwards, so that a call's first line wins
    return Listing(lines[:-1], {call.id: n for n in numbers if (call := lines[n].call)})
