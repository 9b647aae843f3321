"""The bytes of a call log. docs/calls.md describes them; the taps write them too."""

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
