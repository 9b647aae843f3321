"""What is known about how the recorded code failed or died."""

from gpudebug.store.schema import Schema

# The sticky CUDA error that the call tracer met: one row at most. `kernel` and the columns after it
# are filled only if the device was sound just before that kernel's launch and failed just after it.
CUDA_FAULTS = Schema(
    "cuda_faults",
    code="int64",
    message="str",
    kernel="str",
    call_id="Int64",
    filename="str",
    lineno="int64",
)

# How the process died: one row at most. `cause` is a signal's name, "exit" for C's exit(), or "" if
# nothing was caught. LAST_STACK is from `seen_ns`: from the death itself, or else from the last
# of the samples, which were `pause_ns` apart. `alive_ns` is its last sign of life.
DEATHS = Schema(
    "deaths", cause="str", at_death="bool", seen_ns="int64", alive_ns="int64", pause_ns="int64"
)
# Outermost frame first.
LAST_STACK = Schema("last_stack", filename="str", lineno="int64", function="str", user="bool")
