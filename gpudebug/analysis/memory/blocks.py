"""The row-per-event and row-per-block tables."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from gpudebug.analysis.memory.ledger import ledger
from gpudebug.analysis.memory.lines import lines, stack
from gpudebug.errors import UsageError
from gpudebug.store.events import ACTION_NAMES, Action
from gpudebug.store.tables.memory import LANES, POOLS, SPACE
from gpudebug.store.trace import Trace

# Block ids count the allocations from 0; the ledger's older blocks follow.


def allocation_seqs(trace: Trace) -> NDArray[np.int32]:
    """The `seq` of each block's allocation, by block id."""
    return trace.derived(_allocation_seqs)


def events_table(trace: Trace) -> pd.DataFrame:
    book, read = ledger(trace), trace.events.read
    allocated = allocation_seqs(trace)
    paired_free = (book.action == Action.FREE) & (book.partner >= 0)
    origin = np.where(paired_free, book.partner, np.arange(len(book.action), dtype=np.int32))
    block_id = np.full(len(origin), -1, np.int64)
    block_id[allocated] = np.arange(len(allocated))
    freed = np.flatnonzero(book.older["free_seq"] >= 0)
    block_id[book.older["free_seq"].to_numpy()[freed]] = len(allocated) + freed
    columns = {
        "seq": np.arange(len(origin)),
        "time_ns": book.time_ns,
        "action": _labels(pd.Series(list(ACTION_NAMES.values())), book.action - 1),
        "address": read("address"),
        "nbytes": read("nbytes")[origin],
        "requested_bytes": read("requested_bytes")[origin],
        "block_id": _optional(block_id[origin]),
        "call_id": _optional(read("call_id")),
    }
    return pd.DataFrame(columns | _places(trace, book.lane_id, book.line_id))


def blocks_table(trace: Trace, block_ids: ArrayLike | None = None) -> pd.DataFrame:
    """These blocks, or all. Columns about a moment outside the recording are missing."""
    book, allocated = ledger(trace), allocation_seqs(trace)
    if block_ids is None:
        block_ids = np.arange(len(allocated) + len(book.older))
    ids = np.sort(np.asarray(block_ids, np.int64))
    seq = allocated[ids[ids < len(allocated)]]
    older = book.older.iloc[ids[len(seq) :] - len(allocated)]

    def joined(new: NDArray[Any], old: Any) -> NDArray[Any]:
        return np.concatenate([new, np.broadcast_to(np.asarray(old, new.dtype), len(older))])

    def column(name: str, old: Any) -> NDArray[Any]:
        return joined(trace.events.take(name, seq), old)

    def time_at(seqs: NDArray[Any]) -> Any:
        times = np.full(len(seqs), -1, np.int64)
        times[seqs >= 0] = book.time_ns[seqs[seqs >= 0]]
        return pd.arrays.IntegerArray(times, seqs < 0)

    alloc_seq, free_seq = joined(seq, -1), joined(book.partner[seq], older["free_seq"])
    columns = {
        "block_id": ids,
        "address": column("address", older["address"]),
        "nbytes": joined(book.delta_bytes[seq], older["nbytes"]),
        "requested_bytes": column("requested_bytes", older["nbytes"]),
        "alloc_seq": _optional(alloc_seq),
        "free_seq": _optional(free_seq),
        "alloc_time_ns": time_at(alloc_seq),
        "free_time_ns": time_at(free_seq),
        "lifetime_ns": time_at(free_seq) - time_at(alloc_seq),
        "live": free_seq < 0,
        "call_id": _optional(column("call_id", -1)),
        "stack_id": column("stack_id", older["stack_id"]),
    }
    lane_id = joined(book.lane_id[seq], older["lane_id"])
    line_id = joined(book.line_id[seq], older["line_id"])
    return pd.DataFrame(columns | _places(trace, lane_id, line_id), index=ids)


def block_stack(trace: Trace, block_id: int) -> pd.DataFrame:
    count = len(allocation_seqs(trace)) + len(ledger(trace).older)
    if not 0 <= block_id < count:
        raise UsageError(f"There is no block {block_id}: the recording has {count:,}, from 0.")
    return stack(trace, int(blocks_table(trace, [block_id])["stack_id"].iloc[0]))


def live_block_ids(trace: Trace, seq: int | None = None) -> NDArray[np.int64]:
    """The blocks alive just after event `seq`, or at the end."""
    book, allocated = ledger(trace), allocation_seqs(trace)
    seq = len(book.action) if seq is None else seq
    free_seq = book.partner[allocated[: np.searchsorted(allocated, seq, "right")]]
    older_free_seq = book.older["free_seq"].to_numpy()
    older = np.flatnonzero((older_free_seq < 0) | (older_free_seq > seq))
    return np.append(np.flatnonzero((free_seq < 0) | (free_seq > seq)), len(allocated) + older)


def _allocation_seqs(trace: Trace) -> NDArray[np.int32]:
    return np.flatnonzero(ledger(trace).action == Action.ALLOCATE).astype(np.int32)


def _places(trace: Trace, lane_id: NDArray[Any], line_id: NDArray[Any]) -> dict[str, Any]:
    lanes = trace.table(LANES).join(trace.table(POOLS), on="pool_id")
    line_table = lines(trace).table
    return {
        "stream": lanes["stream"].to_numpy()[lane_id],
        "thread": lanes["thread"].to_numpy()[lane_id],
        **{name: _labels(lanes[name], lane_id) for name in [*SPACE, "pool", "task"]},
        "filename": _labels(line_table["filename"], line_id),
        "lineno": line_table["lineno"].to_numpy()[line_id],
        "source": _labels(line_table["source"], line_id),
    }


def _labels(values: "pd.Series[Any]", rows: NDArray[Any]) -> Any:
    """`values[rows]` as a categorical: one or two bytes a row instead of a string."""
    return pd.Categorical(values).take(rows)


def _optional(ids: NDArray[Any]) -> Any:
    return pd.arrays.IntegerArray(ids.astype(np.int64), ids < 0)
