"""The state of the process when memory ran out or seemed to leak, on which the verdict rests.

Each inspection of the process is a *check*. Its rows share `worker` and `check_id`.
"""

from gpudebug.store.schema import Schema

# `moment` is "failure" (inside the allocation that failed) or "end" (after the traced code).
CHECKS = Schema(
    "memory_checks",
    worker="str",
    check_id="int64",
    seq="int64",
    time_ns="int64",
    moment="str",
    device="str",  # of the failure
    allocator="str",
    requested_bytes="int64",
    searched="bool",  # false: the pools were read, but nobody looked for holders
    out_of_memory="bool",  # at the end: the code ended in an out-of-memory error
    run="int64",  # how often this cell has been traced, this time included
    ends_debug="str",  # the cell whose traceback a release would drop
)

DEVICE_STATES = Schema(
    "device_states",
    worker="str",
    check_id="int64",
    device="str",
    total_bytes="Int64",
    free_bytes="Int64",
    driver_bytes="int64",
    process_bytes="Int64",  # this process, as NVML counts it
    other_pids="str",  # of the other processes that NVML lists, separated by ", "
)

POOL_STATES = Schema(
    "pool_states",
    worker="str",
    check_id="int64",
    device="str",
    allocator="str",
    memory="str",
    failed="bool",
    used_bytes="int64",
    reserved_bytes="int64",
    counted="bool",  # false: `used_bytes` is only what the search found
    size_unknown="bool",  # the pool may hold more than `reserved_bytes`
    preallocated="bool",  # it took `reserved_bytes` at once, whatever was needed
    split_bytes="int64",  # idle, but in segments that are partly in use, so not to be returned
    limit_bytes="Int64",
    limited_bytes="int64",  # what counts against the limit
    reserve_bytes="int64",  # of those, what the recording had set aside for the diagnosis
    # The rest is known for CuPy's pools only.
    other_stream_bytes="int64",
    other_streams="int64",
    largest_free_bytes="Int64",  # on the current stream
    segment_address="uint64",  # the partly used segment with the most idle bytes
    segment_bytes="int64",
    segment_free_bytes="int64",
    pinned_by="str",  # the path to the largest buffer in that segment
    pinned_filename="str",
    pinned_lineno="int64",
)

# Buffers that differ only in an index or a key are one row.
HOLDERS = Schema(
    "holders",
    worker="str",
    check_id="int64",
    device="str",
    allocator="str",
    memory="str",
    kind="str",
    path="str",
    variable="str",  # the user's own, at which `path` starts: "x" or "f(): x"; else ""
    also_held_by="str",
    model="str",  # the path of the model or optimizer whose own tensors these are
    example="str",  # the whole path of one of those
    cycle="str",  # for garbage, the way from the start of `path` back to it
    cycle_package="str",  # the library whose objects alone make up that cycle
    buffers="int64",
    nbytes="int64",
    view_bytes="int64",
    releasable="bool",
    filename="str",
    lineno="int64",
    call="str",  # the library function that the line called
    run="int64",  # which run of the traced cell made them, from 1; 0 if none did
)

# The lines that made several figures which pyplot still had open at the end.
OPEN_FIGURES = Schema(
    "open_figures",
    worker="str",
    filename="str",
    lineno="int64",
    figures="int64",
    canvas_bytes="int64",  # the pixels of those that were drawn, which no traced allocator holds
)

# The user's lines that were running when the recording began, such as `with record():`.
OUTER_LINES = Schema("outer_lines", filename="str", lineno="int64")
