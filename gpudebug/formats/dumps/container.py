"""The DumpData container: an 8-byte length, a protobuf header, then the payloads."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import DTypeLike, NDArray

from gpudebug.formats.dumps.proto import DumpData
from gpudebug.store.tensors import dtypes, layouts
from gpudebug.store.tensors.layouts import Shape
from gpudebug.store.tensors.payload import Payload

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 64 << 20
ALIGNMENT = 64

# In the order of their payloads: what we call each group, and its field in the header.
GROUPS = {"input": "input", "output": "output", "buffer": "buffer", "workspace": "space"}

# The attribute that we add to a header. It is JSON that names the dtypes which have no code, such
# as {"input.0": ">f4"}, and is padded with spaces to align the first payload.
_OWN_ATTRIBUTE = "gpudebug"

TensorType = tuple[DTypeLike, Sequence[int]]


@dataclass(frozen=True, eq=False)
class DumpTensor:
    """One input, output, buffer or workspace of an operator."""

    io: str
    slot: int
    payload: Payload
    _data: NDArray[np.uint8] = field(repr=False)

    @property
    def array(self) -> NDArray[Any]:
        """In its logical layout, unless `note` says why not."""
        return self.payload.logical(self._data)

    @property
    def raw(self) -> NDArray[Any]:
        """As the device laid it out."""
        return self.payload.stored(self._data)

    @property
    def note(self) -> str:
        return self.payload.note


@dataclass(frozen=True, eq=False)
class Dump:
    """One operator's dump. `header` is the DumpData protobuf message."""

    name: str
    header: Any = field(repr=False)
    tensors: list[DumpTensor]

    @property
    def inputs(self) -> list[NDArray[Any]]:
        return [tensor.array for tensor in self.tensors if tensor.io == "input"]

    @property
    def outputs(self) -> list[NDArray[Any]]:
        return [tensor.array for tensor in self.tensors if tensor.io == "output"]


@dataclass(frozen=True)
class Contents:
    """The tensors that a header lists."""

    header: Any
    payloads: dict[tuple[str, int], Payload]  # by group and slot, in file order
    end: int


def encode_header(
    op_name: str,
    inputs: Iterable[TensorType] = (),
    outputs: Iterable[TensorType] = (),
    dump_time_us: int | None = None,
) -> bytes:
    """The length and header for row-major tensors, each given as `(dtype, shape)`.

    Their bytes must follow back to back, inputs first.
    """
    stamp = time.time_ns() // 1000 if dump_time_us is None else dump_time_us
    header = DumpData(version="2.0", dump_time=stamp, op_name=op_name)
    uncoded = {}
    for io, types in (("input", inputs), ("output", outputs)):
        for slot, (dtype, shape) in enumerate(types):
            name = dtypes.dtype_name(dtypes.as_dtype(dtype))
            if name not in dtypes.CODES:
                uncoded[f"{io}.{slot}"] = name
            getattr(header, io).add(
                data_type=dtypes.CODES.get(name, 0),
                format=layouts.FORMAT_CODES["ND"],
                shape={"dim": shape},
                original_shape={"dim": shape},
                size=math.prod(shape) * dtypes.parse_dtype(name).itemsize,
            )
    attribute = header.attr.add(name=_OWN_ATTRIBUTE, value=json.dumps(uncoded))
    while padding := -(LENGTH_BYTES + header.ByteSize()) % ALIGNMENT:
        attribute.value += " " * padding
    encoded: bytes = header.SerializeToString()
    return len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded


def header_end(start: bytes) -> int:
    """Where the payloads begin, from a dump's first 8 bytes."""
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(
            f"its header length, {length:,} bytes, is past the end of any header "
            f"(the limit is {MAX_HEADER_BYTES:,})"
        )
    return LENGTH_BYTES + length


def check_header_fits(end: int, nbytes: int) -> None:
    if nbytes < LENGTH_BYTES:
        raise ValueError(f"it ends after {nbytes} bytes, inside the 8-byte header length")
    if end > nbytes:
        raise ValueError(
            f"its header length, {end - LENGTH_BYTES:,} bytes, is past the end: "
            f"only {nbytes - LENGTH_BYTES:,} follow"
        )


def check_payloads_fit(contents: Contents, nbytes: int) -> None:
    if nbytes < contents.end:
        raise ValueError(
            f"it is cut short: the sizes in its header add up to {contents.end:,} bytes, "
            f"and it has {nbytes:,}"
        )


def parse_header(encoded: bytes) -> Contents:
    """Raises ValueError with a clause that says what is wrong, for the caller to name the dump."""
    header = decode(encoded)
    payloads, offset = {}, LENGTH_BYTES + len(encoded)
    for io, slot, entry in entries(header):
        payloads[io, slot] = describe(header, io, slot, offset, entry.size)
        offset += entry.size
    return Contents(header, payloads, offset)


def decode(encoded: bytes) -> Any:
    try:
        header = DumpData.FromString(encoded)
    except DecodeError:
        raise ValueError("its header is not a valid DumpData protobuf") from None
    if not (header.version or header.op_name or any(entries(header))):
        raise ValueError("its header has no version, operator or tensor, so it is not DumpData")
    return header


def entries(header: Any) -> Iterator[tuple[str, int, Any]]:
    for io, name in GROUPS.items():
        for slot, entry in enumerate(getattr(header, name)):
            yield io, slot, entry


def describe(header: Any, io: str, slot: int, offset: int, size: int) -> Payload:
    def undecoded(note: str) -> Payload:
        return Payload("uint8", (size,), offset, layouts.BYTES, note=note)

    entry = getattr(header, GROUPS[io])[slot]
    if io not in ("input", "output"):
        return undecoded("")
    dtype = dtypes.DECODED.get(entry.data_type) or _own_dtypes(header).get(f"{io}.{slot}")
    if dtype is None:
        kind = dtypes.UNDECODED.get(entry.data_type, entry.data_type)
        return undecoded(f"raw bytes: dtype {kind} is not decoded")
    stored = tuple(entry.shape.dim)
    expected = math.prod(stored) * dtypes.parse_dtype(dtype).itemsize
    if size == 0 and not stored:  # an optional input that the operator was not given
        return Payload(dtype, (0,), offset)
    if not layouts.is_possible(stored):
        raise ValueError(f"{io} {slot} has size {size:,} and the impossible shape {stored[:8]}")
    if size != expected:
        raise ValueError(
            f"the size of {io} {slot}, {size:,} bytes, disagrees with its shape: "
            f"{dtype} {stored} takes {expected:,}"
        )
    return _arranged(entry, dtype, stored, offset)


def _arranged(entry: Any, dtype: str, stored: Shape, offset: int) -> Payload:
    layout, logical = layouts.format_name(entry.format), tuple(entry.original_shape.dim)
    # MindSpore leaves a vector as it is, although it was asked for in NZ.
    if layout in layouts.PLAIN or ("L_NZ" in layout and len(stored) < 4 and logical == stored):
        return Payload(dtype, stored, offset, layout)
    original = entry.original_op.format if hasattr(entry, "original_op") else 0
    if not layouts.is_blocked(layout) or not logical or max(logical) >= 1 << 63:
        return Payload(dtype, stored, offset, layout, note=layouts.why_raw(layout))
    fitted = layouts.fit(layout, stored, logical, entry.sub_format, layouts.format_name(original))
    if fitted is None:
        note = f"raw: logical shape {logical} does not give the {layout} shape {stored}"
        return Payload(dtype, stored, offset, layout, note=note)
    return Payload(dtype, logical, offset, fitted, stored, entry.sub_format)


def _own_dtypes(header: Any) -> dict[str, str]:
    for attribute in header.attr:
        if attribute.name == _OWN_ATTRIBUTE and attribute.value.startswith("{"):
            return {key: str(name) for key, name in json.loads(attribute.value).items()}
    return {}
