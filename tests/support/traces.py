"""Small traces written out by hand."""

from gpudebug.store.events import Action, Events
from gpudebug.store.tables.context import SOURCES
from gpudebug.store.tables.memory import LANES, POOLS, STACKS
from gpudebug.store.trace import Trace

ACTIONS = {"+": Action.ALLOCATE, "-": Action.FREE, "!": Action.FAILURE}
GPU = {"device": "cuda:0", "allocator": "cupy", "memory": "device", "pool": "default"}


def make_trace(events, pools=(GPU,), source="", tables=None, **meta):
    """`events` are (action, address, nbytes, line of In[1]), with a pool's index as a fifth item.

    The action is "+", "-" or "!" (a failure). Events are a millisecond apart.
    """
    rows = [(*event, 0)[:5] for event in events]
    actions, addresses, sizes, linenos, lanes = zip(*rows, strict=True) if rows else [()] * 5
    frames = [
        {"caller_id": -1, "filename": "In[1]", "lineno": n, "function": "<module>", "user": True}
        for n in range(1, max(linenos, default=0) + 1)
    ]
    return Trace(
        {"origin": "capture", "status": "ok", "title": "In[1]", "filename": "In[1]", **meta},
        Events.from_arrays(
            time_ns=[1_000_000 * seq for seq in range(len(rows))],
            action=[ACTIONS[action] for action in actions],
            address=addresses,
            nbytes=sizes,
            lane_id=lanes,
            stack_id=[lineno - 1 for lineno in linenos],
        ),
        {
            POOLS.name: POOLS.build(list(pools)),
            LANES.name: LANES.build([{"pool_id": i, "thread": 1} for i in range(len(pools))]),
            STACKS.name: STACKS.build(frames),
            SOURCES.name: SOURCES.build([{"filename": "In[1]", "text": source}]),
            **(tables or {}),
        },
    )
