"""The tables that give allocation events their meaning. An id is a row's position."""

from gpudebug.store.schema import Schema

SPACE = ["worker", "device", "allocator", "memory"]

# A pool is one allocator object on one device. Pools that agree on SPACE are one memory space.
POOLS = Schema(
    "pools",
    worker="str",  # "" outside a cluster
    device="str",
    allocator="str",
    memory="str",
    pool="str",  # a label: "default", "pool 2", "async", "unpooled"
    start_bytes="Int64",  # the allocator's own count, where it has one
    counted_end_bytes="Int64",
    limit_bytes="Int64",
)

# Where an event happened. Events name a lane instead of repeating these columns.
LANES = Schema("lanes", pool_id="int64", thread="int64", stream="uint64", task="str")

# A tree of frames: a stack is its innermost frame and, through `caller_id` (-1 at the root, else
# less than the row's own id), the rest. `filename` is as shown, such as "In[3]".
STACKS = Schema(
    "stacks", caller_id="int64", filename="str", lineno="int64", function="str", user="bool"
)

# What a pool holds from the driver, from event `seq` on (before that event takes effect).
RESERVED = Schema("reserved", seq="int64", time_ns="int64", pool_id="int64", reserved_bytes="int64")

# Blocks known to be live at the start. Optional: their bytes are part of `start_bytes` anyway.
OLDER_BLOCKS = Schema(
    "older_blocks",
    lane_id="int64",
    address="uint64",
    nbytes="int64",
    stack_id="int64",
)
