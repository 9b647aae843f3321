"""A run of one second whose transfers are written out by hand."""

from gpudebug.store.tables.memory import STACKS
from gpudebug.store.tables.transfers import TRANSFERS
from tests.support.traces import make_trace

MS = 1_000_000


def transfer_trace(source, *series, **meta):
    """A series is (stack, kind, count, bytes of each, milliseconds of each), evenly spaced.

    A stack lists its frames, outermost first: a line of In[1], or "file:function" in a library.
    """
    frames, rows = [], []
    for stack, kind, count, nbytes, wait_ms in series:
        for depth, frame in enumerate(stack):
            is_users = isinstance(frame, int)
            filename, function = ("In[1]", "<module>") if is_users else frame.split(":")
            place = {"filename": filename, "function": function, "lineno": frame if is_users else 1}
            frames.append(
                {"caller_id": len(frames) - 1 if depth else -1, "user": is_users, **place}
            )
        wait_ns = int(wait_ms * MS)
        each = {"library": "cupy", "kind": kind, "stack_id": len(frames) - 1 if stack else -1}
        each |= {"count": 1, "nbytes": nbytes, "wait_ns": wait_ns, "longest_ns": wait_ns}
        starts = [turn * 1000 * MS // count for turn in range(count)]
        rows += [{**each, "time_ns": at, "end_time_ns": at + wait_ns} for at in starts]
    tables = {STACKS.name: STACKS.build(frames), TRANSFERS.name: TRANSFERS.build(rows)}
    events = [("+", 512, 4096, 1), ("+", 8192, 1024, 1)]
    return make_trace(events, source=source, tables=tables, duration_ns=1000 * MS, **meta)
