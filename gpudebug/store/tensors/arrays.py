"""The values of a row of TENSORS."""

import operator
import reprlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from gpudebug.errors import FormatError, GpudebugError, StorageError, UsageError
from gpudebug.store.tables.tensors import tensor_listing
from gpudebug.store.tensors.payload import Payload
from gpudebug.store.trace import Bytes, Trace

Blobs = Mapping[str, Callable[[], Bytes]]
HOW_TO_KEEP = "Record with --keep, --keep-line, --keep-every or --keep-all."


def tensor_array(trace: Trace, label: int) -> NDArray[Any]:
    """`Recording.tensor`: checks the label, and warns if the array is not the logical one."""
    listing = tensor_listing(trace)
    try:
        position = operator.index(label)
    except TypeError:
        position = -1
    if not 0 <= position < len(listing):
        labels = f"the labels 0 to {len(listing) - 1}" if len(listing) else "no rows"
        raise UsageError(f"There is no tensor {reprlib.repr(label)}. The table has {labels}.")
    row = listing.iloc[position].to_dict()
    if not row["blob"]:
        why = row["note"] or "only its statistics were recorded"
        raise UsageError(
            f"The values of {tensor_title(row)} were not kept: {why}."
            + ("" if row["file"] else f" {HOW_TO_KEEP}")
        )
    if row["note"].startswith("raw"):
        warnings.warn(f"{tensor_title(row)} comes back {row['note']}.", stacklevel=4)
    return row_array(trace.blobs, row)


def kept_array(trace: Trace, label: int) -> NDArray[Any] | None:
    """The values in their logical layout, or None if they were not kept."""
    row = tensor_listing(trace).iloc[label].to_dict()
    return row_array(trace.blobs, row) if row["blob"] else None


def row_array(blobs: Blobs, row: Mapping[Any, Any]) -> NDArray[Any]:
    try:
        if row["blob"] not in blobs:
            raise ValueError("they are missing from the recording")
        return Payload.of_row(row).logical(blobs[row["blob"]]())
    except GpudebugError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot read {_where(row)}: {error.strerror or error}.") from error
    except (ValueError, TypeError, LookupError, ArithmeticError, MemoryError) as error:
        raise FormatError(f"Cannot read {_where(row)}: {error}.") from error


def tensor_title(row: Mapping[Any, Any]) -> str:
    """`output 0 of Log`."""
    return f"{row['io']} {row['slot']} of {row['op']}"


def _where(row: Mapping[Any, Any]) -> str:
    return f"the values of {tensor_title(row)}" + (f" in {row['file']}" if row["file"] else "")
