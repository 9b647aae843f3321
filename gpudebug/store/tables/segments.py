"""The address ranges that a caching allocator holds, and what the driver had left."""

from gpudebug.store.schema import Schema

# A range taken from the driver (`held`) or given back, before event `seq` takes effect. Ranges
# held at the start come first. `expandable` ranges that touch are one segment, and any part of
# one can be given back. The blocks inside a segment are the recording's live blocks.
SEGMENT_CHANGES = Schema(
    "segment_changes",
    seq="int64",
    time_ns="int64",
    pool_id="int64",
    address="uint64",
    nbytes="int64",
    stream="uint64",
    held="bool",
    expandable="bool",
)

# The device's free bytes when the allocation of event `seq` failed, as the allocator saw them.
DEVICE_FREE = Schema("device_free", seq="int64", time_ns="int64", free_bytes="int64")
