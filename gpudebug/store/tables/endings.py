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
