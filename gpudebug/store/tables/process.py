"""The memory of the process itself and of its children, whichever library took it."""

from gpudebug.store.schema import Schema

# A row whenever the figure has moved, in the order of time for each worker and device.
PROCESS_SAMPLES = Schema(
    "process_samples",
    worker="str",
    device="str",
    time_ns="int64",
    span_ns="int64",  # the figures were read within this time before `time_ns`
    nbytes="int64",  # anonymous memory that is resident or swapped out; on a GPU, NVML's count
    # Growth since the first row, without imports. The last three are from the last `counted` row.
    grown_bytes="int64",  # of `nbytes`
    allocated_bytes="int64",  # handed out by malloc
    reserved_bytes="int64",  # the same, with malloc's slack
    python_bytes="int64",  # the arenas of Python's small objects
    counted="bool",
    exact="bool",  # the code was standing still
    # What was running.
    own="bool",  # gpudebug itself
    compiling="bool",
    filename="str",  # the user's innermost line
    lineno="int64",
    callee_filename="str",  # the function that it had called
    callee="str",
    inner_filename="str",  # the innermost frame of an installed package
)

# Traced blocks that were alive at the end: when each was made, and how much was never touched.
UNTOUCHED_BLOCKS = Schema("untouched_blocks", worker="str", time_ns="int64", nbytes="int64")

# What the sampled lines call, by the names in their source. Compiled code shows in no stack.
LINE_CALLEES = Schema("line_callees", filename="str", lineno="int64", callee="str", package="str")

# Descendants that started, grew or worked during the recording. The last row of each counts.
# Sizes leave out what a fork shares with its parent.
CHILD_PROCESSES = Schema(
    "child_processes", worker="str", pid="int64", name="str", peak_bytes="int64", end_bytes="int64"
)
