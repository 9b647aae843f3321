"""Decodes a stored call log. It builds only the classes of this package, and executes nothing."""

import re
import struct
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin

from gpudebug import collector
from gpudebug.errors import FormatError
from gpudebug.store.calls.encoding import (
    CLASSES,
    DATA_BLOB,
    FIELDS,
    FORMAT_VERSION,
    LOG_BLOB,
    Amendment,
    Constant,
    RecordKind,
)
from gpudebug.store.calls.records import (
    Bind,
    Call,
    CallLog,
    Final,
    Form,
    Layout,
    Object,
    Origin,
    Release,
    Site,
    Step,
    Target,
)
from gpudebug.store.calls.values import Named, Ref, Value
from gpudebug.store.trace import Trace

_FRAME = struct.Struct("<BI").unpack_from
_CALL = struct.Struct("<iiiIq").unpack_from
_RETURN = struct.Struct("<iq").unpack_from
_ARRAY = struct.Struct("<iiQ").unpack_from
_INT32 = struct.Struct("<i").unpack_from
_UINT32 = struct.Struct("<I").unpack_from
_THREE_INT32 = struct.Struct("<iii").unpack_from
_TWO_INT32 = struct.Struct("<ii").unpack_from
_INT64 = struct.Struct("<q").unpack_from
_DOUBLE = struct.Struct("<d").unpack_from
_SINGLETONS = {ord("N"): None, ord("T"): True, ord("F"): False, ord("."): ...}
_REF, _END, _INT, _FLOAT, _NEW_ARRAY, _NEW_SCALAR, _CONSTANT, _RECORD = b"r)idankR"
_HOST_ARRAY, _DEVICE_ARRAY = Named("numpy", "ndarray"), Named("cupy", "ndarray")
_DEVICE = re.compile(r"host|cuda:-?\d{1,9}")
_LOG_FIELDS = {"complete": bool, "stopped": str, "environment": dict, "containers": dict}
_LOG_FIELDS["unchecked"] = dict


def _checkable(annotation: Any) -> Any:
    if isinstance(annotation, UnionType):
        return tuple(map(_checkable, get_args(annotation)))
    return object if annotation is Any else get_origin(annotation) or annotation


_FIELD_TYPES = {kind: {f.name: _checkable(f.type) for f in fields(kind)} for kind in CLASSES}
_OBJECT_FIELDS = {kind: {"object", "of"} & set(FIELDS[kind]) for kind in CLASSES}


def has_calls(trace: Trace) -> bool:
    return LOG_BLOB in trace.blobs


def read_calls(trace: Trace) -> CallLog:
    """The call log, which is empty if calls were not traced. It is shared: do not change it."""
    return trace.derived(_read)


def _read(trace: Trace) -> CallLog:
    if not has_calls(trace):
        return CallLog()
    reader = _Reader(trace.blob(LOG_BLOB).tobytes())
    # Records hold no cycles, and collections among millions of them would double the time.
    try:
        with collector.paused():
            reader.read()
    except FormatError:
        raise
    except (
        struct.error,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
    ) as error:
        raise FormatError(f"The call log is damaged at byte {reader.record_start:,}.") from error
    if DATA_BLOB in trace.blobs:
        reader.log.data = trace.blob(DATA_BLOB)
    return reader.log


class _Reader:
    """Decodes the records of one log, in order, into a `CallLog`."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.log = CallLog(complete=False)
        self.record_start = 0
        self.constants: dict[int, Any] = {}
        self.layouts: dict[bytes, Layout] = {}
        self.refs: dict[int, Ref] = {}  # of live objects
        self.calls: dict[int, Call] = {}
        self.hoisted: dict[int, list[Step]] = {}
        self.mentions: dict[int, int] = {}  # an object's id -> where a record names it
        self.call_id = -1  # whose result is being decoded

    def read(self) -> None:
        data, steps, constants, at = self.data, self.log.steps, self.constants, 0
        call, returned, release, bind, value = map(int, RecordKind)
        while at + 5 <= len(data):
            self.record_start = at
            kind, length = _FRAME(data, at)
            start, at = at + 5, at + 5 + length
            if kind == 0 or at > len(data):  # the process died here
                break
            if kind == call:
                self.read_call(start, at)
            elif kind == returned:
                self.read_return(start)
            elif kind == release:
                (object_id,) = _INT32(data, start)
                self.refs.pop(object_id, None)
                if object_id in self.log.objects:
                    crc32 = _UINT32(data, start + 4)[0] if length >= 8 else None
                    steps.append(Release(object_id, crc32))
            elif kind == bind:
                object_id, name = _TWO_INT32(data, start)
                steps.append(Bind(object_id, *constants[name]))
            elif kind == value:
                self.take(self.value(start)[0])
        if self.log.complete and (unknown := self.mentions.keys() - self.log.objects.keys()):
            self.record_start = self.mentions[min(unknown)]
            raise ValueError("an unknown object")
        if self.hoisted:
            self.log.steps = [
                step
                for later in steps
                for step in (
                    *(self.hoisted.get(later.id, ()) if type(later) is Call else ()),
                    later,
                )
            ]

    def read_call(self, at: int, end: int) -> None:
        call_id, site, target, thread, time_ns = _CALL(self.data, at)
        args, at = self.items(at + 24)
        call = Call(call_id, self.constants[target], tuple(args), (), None, self.constants[site])
        if (
            type(call.target) is not Target
            or type(call.site) is not Site
            or call_id != len(self.calls)
        ):
            raise ValueError("not a call")
        call.finished, call.time_ns, call.thread = False, time_ns, thread
        if self.data[at] == _END:
            at += 1
        else:
            named, at = self.items(at)
            call.kwargs = tuple(zip(named[::2], named[1::2], strict=True))
        if at < end:
            call.writes = struct.unpack_from(f"<{(end - at) // 4}i", self.data, at)
        self.calls[call_id] = call
        self.log.steps.append(call)

    def read_return(self, at: int) -> None:
        self.call_id, duration_ns = _RETURN(self.data, at)
        call = self.calls[self.call_id]
        result = call.result = self.value(at + 12)[0]
        call.finished, call.duration_ns = True, duration_ns
        is_operator = call.target.form is Form.OPERATOR or call.target.name == "abs"
        if is_operator and self.data[at + 12] == _REF and not call.writes and result in call.args:
            call.writes = (result.id,)  # NumPy reused a temporary

    def take(self, record: Value) -> None:
        kind = type(record)
        if kind is Constant:
            self.constants[record.index] = record.value
        elif kind is Object:
            self.new(record)
        elif kind is Final:
            self.log.finals.append(record)
        elif kind is Amendment:
            self.amend(record.call_id, record.field, record.value)
        elif isinstance(record, Step):
            self.log.steps.append(record)

    def amend(self, call_id: int, field: str, value: Value) -> None:
        if call_id < 0:
            if field == "version" and value > FORMAT_VERSION:
                raise FormatError("This call log was written by a newer gpudebug. Upgrade it.")
            if field in _LOG_FIELDS:
                if not isinstance(value, _LOG_FIELDS[field]):
                    raise ValueError(f"not a log's {field}")
                setattr(self.log, field, value)
        elif field == "before":
            self.hoisted.setdefault(call_id, []).append(value)
        elif field in ("writes", "entropy"):
            merged = getattr(self.calls[call_id], field) + value
            unique = tuple(dict.fromkeys(merged))
            setattr(self.calls[call_id], field, unique)
        elif isinstance(value, _FIELD_TYPES[Call].get(field, ())):
            setattr(self.calls[call_id], field, value)

    def items(self, at: int) -> tuple[list[Value], int]:
        data, items = self.data, []
        while data[at] != _END:
            item, at = self.value(at)
            items.append(item)
        return items, at + 1

    def value(self, at: int) -> tuple[Value, int]:
        data = self.data
        tag = data[at]
        at += 1
        if tag == _REF:
            (object_id,) = _INT32(data, at)
            return self.refs.get(object_id) or Ref(self.log.objects[object_id].id), at + 4
        if tag == _INT:
            return _INT64(data, at)[0], at + 8
        if tag == _NEW_ARRAY:
            return self.new_array(at)
        if tag in _SINGLETONS:
            return _SINGLETONS[tag], at
        if tag == _FLOAT:
            return _DOUBLE(data, at)[0], at + 8
        if tag == _CONSTANT:
            return self.constants[_INT32(data, at)[0]], at + 4
        if tag == _NEW_SCALAR:
            object_id, constant, size = _THREE_INT32(data, at)
            kind, layout = self.constants[constant]
            if type(kind) is not Named or type(layout) is not Layout:
                raise ValueError("not a scalar")
            scalar = data[at + 12 : at + 12 + size]
            return self.new(
                Object(object_id, kind, layout, -1, self.call_id, scalar)
            ), at + 12 + size
        if tag == _RECORD:
            return self.record(at)
        return self.rarer_value(chr(tag), at)

    def rarer_value(self, tag: str, at: int) -> tuple[Value, int]:
        if tag in "([{":
            items, at = self.items(at)
            if tag == "{":
                return dict(zip(items[::2], items[1::2], strict=True)), at
            return tuple(items) if tag == "(" else items, at
        if tag == ":":
            start, at = self.value(at)
            stop, at = self.value(at)
            step, at = self.value(at)
            return slice(start, stop, step), at
        if tag == "c":
            return complex(*struct.unpack_from("<dd", self.data, at)), at + 16
        end = at + 4 + _UINT32(self.data, at)[0]
        payload = self.data[at + 4 : end]
        if tag == "s":
            return payload.decode(errors="surrogatepass"), end
        if tag == "I":
            return int.from_bytes(payload, "little", signed=True), end
        if tag == "b":
            return payload, end
        raise ValueError(f"unknown tag {tag!r}")

    def record(self, at: int) -> tuple[Value, int]:
        number = self.data[at]
        items, at = self.items(at + 1)
        if number >= len(CLASSES):  # from a later version
            return None, at
        kind = CLASSES[number]
        if kind is Target:
            items[0] = Form(items[0])
        if not all(map(isinstance, items, _FIELD_TYPES[kind].values())):
            raise ValueError(f"not a {kind.__name__}")
        record = kind(*items[: len(FIELDS[kind])])
        if kind is Layout and not _DEVICE.fullmatch(record.device):
            raise ValueError("not a device")
        if any(type(origin) is not Origin for origin in getattr(record, "origins", ())):
            raise ValueError("not an origin")
        for name in _OBJECT_FIELDS[kind]:
            self.mentions[getattr(record, name)] = self.record_start
        return record, at

    def new_array(self, at: int) -> tuple[Ref, int]:
        object_id, storage, digest = _ARRAY(self.data, at)
        end = at + 24 + 16 * self.data[at + 23]
        key = self.data[at + 16 : end]
        layout = self.layouts.get(key) or self.layouts.setdefault(key, self.layout(key))
        kind, digest = (_HOST_ARRAY, digest) if layout.device == "host" else (_DEVICE_ARRAY, None)
        return self.new(Object(object_id, kind, layout, storage, self.call_id, None, digest)), end

    def layout(self, data: bytes) -> Layout:
        constant, device, writeable, ndim, *sizes = struct.unpack(f"<ih?B{2 * data[7]}q", data)
        dtype, dtype_name = self.constants[constant]
        if type(dtype_name) is not str:
            raise ValueError("not a dtype")
        place = "host" if device < 0 else f"cuda:{device}"
        return Layout(dtype, dtype_name, tuple(sizes[:ndim]), tuple(sizes[ndim:]), place, writeable)

    def new(self, made: Object) -> Ref:
        self.log.objects[made.id] = made
        ref = self.refs[made.id] = Ref(made.id)
        return ref
