"""What the checks of `%%check_gpu` found, and what they looked at."""

from gpudebug.store.schema import Schema

# A row for each problem, the first time that it occurs on a line. A later row replaces an earlier
# one with the same id.
CHECK_FINDINGS = Schema(
    "check_findings",
    finding_id="int64",
    kind="str",  # "index", "out_of_bounds_write", "uninitialised" or "divergence"
    severity="str",  # "error", "warning" or "note"
    ignored="bool",  # by --ignore
    headline="str",
    details="str",  # JSON: a list of sentences
    advice="str",
    evidence="str",  # JSON: the finding's numbers, whose keys depend on its kind
    times="int64",  # how often the line did it
    raised="str",  # the message of the error that the check raised, if it did
    time_ns="int64",
    call_id="Int64",
    op="str",
    filename="str",
    lineno="int64",
)

ASSERTS_CHECKED = "torch_asserts"  # a key of `meta`: whether the checks saw PyTorch's operators

# Written at the end: a row for each thing that was checked, or that was left out.
CHECK_COVERAGE = Schema("check_coverage", checked="bool", text="str")
