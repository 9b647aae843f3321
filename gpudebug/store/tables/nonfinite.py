"""What the checks of a captured recording found: NaN, inf and other wrong numbers.

Readers skip an origin whose `cause` they do not know. In a package that `--into` names, a NaN that
is filled in on purpose is that package's answer, so it counts as produced.
"""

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
    route="str",  # JSON: the calls that passed that inf on
    expression="str",  # the call as it was written, in backticks
    subject="str",  # what the user calls the tensor
    position="str",  # `index` in the labels of its container
    run="int64",  # how often the expression had run before
    remarks="str",  # JSON: sentences on a library's warning, and on a callback's arguments
    package="str",  # the library that it was made in
    # A "mask" of 0 and -inf, or a "gap" in labelled data, matters only once it has spread. What is
    # "ignored" never does.
    excuse="str",
    reached="str",  # JSON: the first results that held it
    mattered="bool",  # those are an alarm
    spread_at="str",  # for a fill or missing values, the call that took them out of their places
    used_at="str",  # for those in a table, the first position in the columns that were picked
)

# One row, written once the results have been looked at.
CHECKS = Schema(
    "checks",
    calls="int64",  # with numbers going in or coming out
    nonfinite="bool",  # some NaN or inf was seen, be it a fill
    unexplained="bool",  # a variable holds some that no checked call made
)

# A row for each line that gave a wrong or surprising number other than NaN or inf. A later row
# replaces an earlier one with the same call and kind.
NUMBERS = Schema(
    "wrong_numbers",
    # "integer_overflow", "lossy_cast", "promotion" or "changed_in_place"; or "nan" or "inf", for a
    # Python number that no call gave, or one that a library showed or raised for; or
    # "not_checked", for any other warning from inside a library
    kind="str",
    harmless="bool",  # the values were then masked or left out
    headline="str",
    detail="str",
    advice="str",
    call_id="int64",
    op="str",
    filename="str",
    lineno="int64",
)
