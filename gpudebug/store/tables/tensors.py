"""Tensors, whether captured from running code or read from another tool's dumps."""

import json
import operator
import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from gpudebug.errors import FormatError
from gpudebug.store.schema import Schema
from gpudebug.store.trace import Trace

# A row per input or output of one execution of an operator, in execution order, inputs first.
# A row's position is its label. An array that is only a destination (`out=`) is no input. A foreach
# or fused operator is a call for each parameter, unless it is on the CPU and all is finite.
TENSORS = Schema(
    "tensors",
    op="str",  # "log", "Conv2D"; for a plain array file, the array's name
    expression="str",  # the call as the user wrote it, if they wrote just this one
    io="str",  # "input" or "output"
    slot="int64",
    name="str",  # the operand as the user wrote it, or what the only result was assigned to
    step="int64",  # a dump's iteration; in a capture, how often this call site ran before
    call_id="Int64",  # shared by the rows of one execution; dumps number theirs from 0
    time_ns="int64",
    filename="str",
    lineno="int64",
    module="str",  # the PyTorch module, or the operator's full name in a dump
    rank="int64",
    device="str",
    dtype="str",  # see `dtype_name`
    shape="str",  # see `shape_text`; that of the array handed to the user
    nbytes="int64",
    # Over the finite values, and for complex numbers over their magnitudes. Missing if not known.
    min="float64",
    max="float64",
    mean="float64",
    l2_norm="float64",
    nan_count="Int64",
    posinf_count="Int64",
    neginf_count="Int64",
    zero_count="Int64",
    first_nan="Int64",  # a flat index in C order, or -1
    first_inf="Int64",
    checksum="float64",  # see docs/recording-format.md; missing if not known
    note="str",  # what a reader should know: why it is raw, or was not observed
    file="str",  # the dump file, relative to the folder that was loaded
    # Where the values are, if they were kept: row-major from `offset` in this blob. That of a
    # capture is a DumpData container, and that of a dump is its original file or `.npz` member.
    blob="str",
    offset="int64",
    layout="str",  # "" is row-major; else "column-major", or a device format such as "NC1HWC0"
    stored_shape="str",  # "" unless the values must be rearranged to give `shape`
    groups="int64",  # of a grouped FRACTAL_Z
    # For kept values of a table or the like, JSON: for each axis its title, the position of the
    # first label, and some labels from there on.
    axes="str",
)
MEASURES = ["min", "max", "mean", "l2_norm"]
FLOATS = [*MEASURES, "checksum"]
COUNTS = ["nan_count", "posinf_count", "neginf_count", "zero_count"]
UNINITIALISED = "uninitialised"  # the note of a tensor whose values mean nothing
RATIONED = "not measured again: a large array that is indexed or passed on in a loop"
OPERATORS_SEEN = "torch_operators"  # a key of `meta`: whether any of PyTorch's were checked

# What it takes to run a PyTorch operator again. A later row replaces an earlier one of its call.
RECIPES = Schema(
    "operator_recipes",
    call_id="int64",
    # JSON. `tensors` describes those that it needs. `operator` is its `name`, `args` and `kwargs`,
    # in which {"tensor": n} stands for one of them; it is absent for data that was only loaded.
    # `outputs` says where each output row's tensor is afterwards, and those from `private_from`
    # on are its working space. In a backward pass, `forward` is the operator whose derivative it
    # belongs to, with the `gradients` of its results.
    recipe="str",
    kept="str",  # JSON: the blob and offset that each tensor's `values` is an index of, or null
)

# A row per unit of an Ascend Opdebug record. `record` is the whole decoded record, as JSON.
OVERFLOWS = Schema(
    "overflows",
    file="str",
    slot="int64",
    rank="int64",
    step="int64",
    unit="str",  # "AI Core", "AIV", ...
    stream_id="uint64",
    task_id="uint64",
    status="uint64",
    module="str",  # the dumped operator with that stream and task, if there is one
    record="str",
)


@dataclass(frozen=True, eq=False)
class UnmeasuredTensors:
    """Takes the place of TENSORS in `Trace.tables` until the statistics are needed.

    Computing them means reading many files.
    """

    listing: pd.DataFrame
    measure: Callable[[Sequence[int]], pd.DataFrame]  # these rows, with their statistics

    def __call__(self) -> pa.Table:
        return TENSORS.build(self.measure(range(len(self.listing))))


def tensor_listing(trace: Trace) -> pd.DataFrame:
    """The rows of TENSORS without reading any values, so their statistics may be missing."""
    table = trace.tables.get(TENSORS.name)
    return table.listing if isinstance(table, UnmeasuredTensors) else trace.table(TENSORS)


def has_tensors(trace: Trace) -> bool:
    """Counting reads the whole table, which a capture makes only once it has a row."""
    is_captured = trace.meta.get("origin") == "capture" and TENSORS.name in trace.tables
    return is_captured or tensor_count(trace) > 0


def tensor_count(trace: Trace) -> int:
    table = trace.tables.get(TENSORS.name)
    if isinstance(table, UnmeasuredTensors):
        return len(table.listing)
    return trace.count(TENSORS)


def measured_rows(trace: Trace, labels: Sequence[int]) -> pd.DataFrame:
    """These rows of TENSORS with their statistics, reading the values of no others."""
    table = trace.tables.get(TENSORS.name)
    if isinstance(table, UnmeasuredTensors):
        return table.measure(labels)
    return trace.table(TENSORS).iloc[list(labels)]


def records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Each row with its `label`, and None for a missing count. Much faster than `to_dict`."""
    missing: Any = None
    columns = [
        (values if name in FLOATS else values.to_numpy(object, na_value=missing)).tolist()
        for name, values in rows.items()
    ]
    names = ["label", *map(str, rows.columns)]
    return [dict(zip(names, row, strict=True)) for row in zip(rows.index, *columns, strict=True)]


def shape_text(shape: Iterable[int]) -> str:
    return str([int(length) for length in shape])


@lru_cache(maxsize=4096)
def parse_shape(text: str) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, json.loads(text or "[]")))
        if all(0 <= length < 2**63 for length in shape):
            return shape
    except (RecursionError, TypeError, ValueError):
        pass
    raise FormatError(f"The recording is damaged: {reprlib.repr(text)} is not a tensor's shape.")


class AxisNames(NamedTuple):
    """One item of `axes`. Positions whose labels were not kept stand for themselves."""

    title: str
    start: int
    labels: list[str]

    def has(self, at: int) -> bool:
        return 0 <= at - self.start < len(self.labels)

    def label(self, at: int) -> str:
        return self.labels[at - self.start] if self.has(at) else f"[{at}]"

    def text(self, at: int) -> str:
        return f"{self.title}{'=' * self.has(at)}{self.label(at)}"


def parse_axes(text: str, ndim: int) -> list[AxisNames]:
    try:
        axes = [
            AxisNames(str(a), int(b), list(map(str, c))) for a, b, c in json.loads(text or "[]")
        ]
    except (RecursionError, TypeError, ValueError):
        raise FormatError("The recording is damaged: a tensor's labels cannot be read.") from None
    return axes if len(axes) == ndim else []


def comparable_name(name: str) -> str:
    """An operator's name in a form that ignores slashes, dots and spaces.

    File names change those characters.
    """
    return re.sub(r"[\W_]+", "_", name)
