"""The history of the vitals."""

from gpudebug.store.schema import Schema

# A row each time a vital is set, or a sampled one changes: a value holds until the next row.
VITALS = Schema(
    "vitals",
    time_ns="int64",
    worker="str",  # "" outside a cluster
    name="str",
    attr="str",
    value="str",  # as printed on a [TORCH_VITAL] line
    type="str",  # what `value` stands for: "str", "int", "float" or "bool"
    sampled="bool",  # measured by the sampler; `name` is then a device, such as "cuda:0" or "host"
)
