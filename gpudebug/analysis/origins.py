"""Which line made a buffer that is alive now, as far as recordings know."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.analysis.blocks import allocation_seqs
from gpudebug.analysis.ledger import ledger
from gpudebug.analysis.lines import lines
from gpudebug.store.events import Action
from gpudebug.store.tables.memory import POOLS, STACKS
from gpudebug.store.trace import Trace


def origins(
    traces: Iterable[Trace], addresses: NDArray[np.uint64], nbytes: NDArray[np.int64]
) -> pd.DataFrame:
    """A row per buffer: filename, lineno, source, call, and `trace`, a position or -1.

    `traces` are this process's, newest first. The newest that saw an address decides.
    """
    texts = {name: np.full(len(addresses), "", object) for name in ("filename", "source", "call")}
    lineno, found_in = np.zeros(len(addresses), np.int64), np.full(len(addresses), -1)
    undecided = np.arange(len(addresses))
    for position, trace in enumerate(traces):
        if not len(undecided):
            break
        if not len(trace.events):
            continue
        seqs = surviving_seqs(trace)
        live = pd.Series(seqs, trace.events.take("address", seqs))
        live = live[~live.index.duplicated(keep="last")]
        row = live.index.get_indexer(pd.Index(addresses[undecided]))
        buffers, seqs = undecided[row >= 0], live.to_numpy()[row[row >= 0]]
        sizes = [trace.events.take(name, seqs) for name in ("nbytes", "requested_bytes")]
        same = (nbytes[buffers] == sizes[0]) | (nbytes[buffers] == sizes[1])
        buffers, seqs = buffers[same], seqs[same]
        places = lines(trace).table.iloc[ledger(trace).line_id[seqs]]
        texts["filename"][buffers], texts["source"][buffers] = places["filename"], places["source"]
        texts["call"][buffers] = _calls(trace, trace.events.take("stack_id", seqs))
        lineno[buffers], found_in[buffers] = places["lineno"], position

        book = ledger(trace)
        ended = np.flatnonzero((book.action == Action.FREE) & (book.partner < 0))
        gone = np.isin(addresses[undecided], trace.events.take("address", ended))
        undecided = undecided[(row < 0) & ~gone]
    columns = {name: pd.Series(values, dtype=object) for name, values in texts.items()}
    return pd.DataFrame({**columns, "lineno": lineno, "trace": found_in})


def surviving_seqs(trace: Trace) -> NDArray[np.int32]:
    """The allocations in this process that the recording did not see freed."""
    book, seqs = ledger(trace), allocation_seqs(trace)
    seqs = seqs[book.partner[seqs] < 0]
    local = (trace.table(POOLS)["worker"] == "").to_numpy()
    return seqs[local[book.pool_of_lane[book.lane_id[seqs]]] & (book.delta_bytes[seqs] > 0)]


def _calls(trace: Trace, stack_ids: NDArray[Any]) -> list[str]:
    """For each stack, the public library function that the user's innermost line called."""
    stacks = trace.table(STACKS)
    caller, user, function = (stacks[name].tolist() for name in ("caller_id", "user", "function"))
    names = {}
    for stack_id in np.unique(stack_ids).tolist():
        at, called = stack_id, ""
        while at >= 0 and not user[at]:
            at, called = caller[at], function[at]
        names[stack_id] = called if at >= 0 and called[:1].isalpha() else ""
    return [names[stack_id] for stack_id in stack_ids.tolist()]
