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

THREADS = Schema("threads", worker="str", thread="int64", name="str")  # those that Python named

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

# How far the process's own figures rose from the start, with traced memory and without imports.
# The last row of each worker and device counts.
PROCESS_GROWTH = Schema(
    "process_growth",
    worker="str",
    device="str",
    allocated_bytes="int64",  # handed out by malloc and by Arrow's pool
    mapped_bytes="int64",  # taken straight from the kernel or from the GPU's driver
    passing_bytes="int64",  # resident for a while, above both the start and the end
    filled_bytes="int64",  # older memory that became resident, which is in none of the above
    arrow_bytes="int64",  # how far Arrow's pool rose
    threads="int64",
    counts_malloc="bool",  # false: what malloc handed out is part of `mapped_bytes`
    new_context="bool",  # the code started CUDA, which takes memory of its own
    all_processes="bool",  # the figure is the whole GPU's
)
