"""Copies between the host and a GPU, and waits for a GPU."""

from gpudebug.store.schema import Schema

KINDS = ("to_host", "to_device", "wait")

# A row per transfer, or in a long run per stack, kind and stretch of time. A row whose `count` is 0
# adds to the wait of an earlier copy. `longest_ns` is the longest wait in the row.
TRANSFERS = Schema(
    "transfers",
    worker="str",
    library="str",
    kind="str",
    stack_id="int64",
    time_ns="int64",
    end_time_ns="int64",
    count="int64",
    nbytes="int64",
    wait_ns="int64",
    longest_ns="int64",
)
