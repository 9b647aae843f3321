"""The bytes of a call log. The taps write them too.

DATA_BLOB is saved bytes, each piece at a multiple of 64. LOG_BLOB is a sequence of records: a byte
for the kind, a 32-bit length, and the payload. All numbers are little-endian. The kind is written
last, so a kind of 0 ends a log that was cut short. Readers skip the kinds, classes and trailing
fields that they do not know. The payloads are:

    CALL     i32 id, i32 site constant, i32 target constant, u32 thread, i64 time; the arguments,
             `)`; pairs of name and value, `)`; an i32 for each object written
    RETURN   i32 call id, i64 duration, the result
    RELEASE  i32 object id; for a host array that a local variable held, perhaps a u32 CRC-32
    BIND     i32 object id, i32 constant of `(name, is_global)`
    VALUE    one `R` value: a constant, an amendment, an object, a step or a final

A value starts with its opcode:

    N T F .  None, True, False, ...
    i d c    i64; float64; two float64
    s b I    u32 length, then UTF-8 (lone surrogates allowed), bytes, or a signed integer
    ( [ {    tuple, list or dict: values up to `)`
    :        slice: three values
    r k      i32 object id; i32 constant index
    a        new array: i32 id, i32 storage, u64 digest, i32 constant of `(dtype, name)`,
             i16 device (-1: host), u8 writeable, u8 ndim, i64 shape and strides
    n        new scalar: i32 id, i32 constant of `(type, layout)`, i32 length, its bytes
    R        u8 position in CLASSES, then that class's fields in order, up to `)`
"""

import struct
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

from gpudebug.store.calls import records, values
from gpudebug.store.calls.values import Ref, Value

LOG_BLOB = "calls.log"
DATA_BLOB = "calls.data"
FORMAT_VERSION = 1


class RecordKind(IntEnum):
    """The kinds of record in a call log."""

    CALL = 1
    RETURN = 2
    RELEASE = 3
    BIND = 4
    VALUE = 5


@dataclass(frozen=True, slots=True)
class Constant:
    """Gives a value the index by which later records refer to it."""

    index: int
    value: Value


@dataclass(frozen=True, slots=True)
class Amendment:
    """Sets a field of a call, or of the log if `call_id` is -1. The field "before" puts a step
    ahead of the call; "writes" and "entropy" add to what is there."""

    call_id: int
    field: str
    value: Value


@dataclass(frozen=True, slots=True)
class Encoded:
    """Stands for a value whose bytes are already known."""

    data: bytes


# A class's position is its number in the log: only ever add to the end.
CLASSES: list[Any] = [
    *(Constant, Amendment, values.Named, values.Made, values.Scalar, values.Saved, values.Pickled),
    *(values.Opaque, records.Site, records.Target, records.Layout, records.Object, records.Raised),
    *(
        records.Call,
        records.Load,
        records.ArrayView,
        records.Fill,
        records.Build,
        records.Overwrite,
    ),
    records.Final,
    records.Origin,
]
FIELDS = {kind: [field.name for field in fields(kind)] for kind in CLASSES}
_NUMBERS = {kind: number for number, kind in enumerate(CLASSES)}
_SINGLETONS = {id(None): b"N", id(True): b"T", id(False): b"F", id(...): b"."}


def encode(value: Value) -> bytes:
    kind = type(value)
    if kind is int and -(2**63) <= value < 2**63:
        return b"i" + struct.pack("<q", value)
    if id(value) in _SINGLETONS:
        return _SINGLETONS[id(value)]
    if kind is Encoded:
        return value.data  # type: ignore[no-any-return]
    if kind is tuple or kind is list:
        return b"%b%b)" % (b"(" if kind is tuple else b"[", b"".join(map(encode, value)))
    if kind is Ref:
        return b"r" + struct.pack("<i", value.id)
    if isinstance(value, str):
        return _sized(b"s", value.encode(errors="surrogatepass"))
    if kind in _NUMBERS:
        body = b"".join([encode(getattr(value, name)) for name in FIELDS[kind]])
        return b"R%c%b)" % (_NUMBERS[kind], body)
    if kind is float:
        return b"d" + struct.pack("<d", value)
    if kind is complex:
        return b"c" + struct.pack("<dd", value.real, value.imag)
    if kind is bytes:
        return _sized(b"b", value)
    if kind is int:
        return _sized(b"I", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    if kind is slice:
        return b":" + encode(value.start) + encode(value.stop) + encode(value.step)
    if kind is dict:
        return b"{%b)" % b"".join([encode(key) + encode(item) for key, item in value.items()])
    raise TypeError(f"A call log cannot hold a {kind.__name__}.")


def constant_reference(index: int) -> Encoded:
    return Encoded(b"k" + struct.pack("<i", index))


def _sized(tag: bytes, data: bytes) -> bytes:
    return tag + struct.pack("<I", len(data)) + data
