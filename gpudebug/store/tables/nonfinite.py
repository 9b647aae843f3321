"""Where NaN and inf first appeared in a captured recording."""

from gpudebug.store.schema import Schema

# A row for each origin, the first time that it occurs on a line. A later row replaces an earlier
# one with the same id.
ORIGINS = Schema(
    "nonfinite",
    origin_id="int64",  # rises with time
    kind="str",  # "NaN" or "inf"
    # "produced" by the call; came in with an "input"; "asked" for, as a fill or a mask;
    # "uninitialised" memory; or "internal" to an operator that may yet mask it
    cause="str",
    spread="bool",  # a later result, or that of this call, held it
    # The row of `tensors`, and what is shown of it.
    call_id="int64",
    io="str",
    slot="int64",
    op="str",
    module="str",
    filename="str",
    lineno="int64",
    dtype="str",
    shape="str",
    count="int64",  # 0 if not known
    index="int64",  # flat, in C order; -1 if not known
    reason="str",  # "0 / 0"
    inputs="str",  # a sentence on the inputs
    input_values="str",  # JSON: for each input the text of its value at `index`, or null
    parent_id="int64",  # for a NaN, the origin of the inf that went into it, or -1
    route="str",  # the calls that passed that inf on
)
