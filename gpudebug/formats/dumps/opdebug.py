"""Decodes Ascend's overflow records into what msaccucmp writes as JSON.

Both the old and the new layout are read. The status bits are not interpreted.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any

_MAGIC = 0x5A5A5A5A
_OLD_BYTES = 2048
_TASK = ["model_id", "stream_id", "task_id", "task_type"]
_ADDRESSES = {"pc_start", "para_base", "kernel_code", "src_addr", "dst_addr"}

# Unit -> where its info block and its status words start, and the names of those words.
_OLD_UNITS = {
    "DHA Atomic Add": (0, 512, ["status"]),
    "L2 Atomic Add": (128, 768, ["status"]),
    "AI Core": (256, 1024, ["kernel_code", "block_idx", "status"]),
}
_NEW_HEAD = struct.Struct("<6I")
_CORE = ["thread_id", "pc_start", "para_base", "core_id", "block_id", "status"]
_NEW_UNITS = [
    ("AIC", _CORE),
    ("AIV", _CORE),
    ("AICPU", ["cpu_id", "thread_id", "status"]),
    ("SDMA", ["thread_id", "src_addr", "dst_addr", "channel_id", "status"]),
]


def overflow_rows(data: bytes) -> Iterator[dict[str, Any]]:
    """A row of OVERFLOWS for each unit that reports a status, or else for the last unit."""
    if int.from_bytes(data[:4], "little") == _MAGIC:
        record = _decode_new(data)
        units = {record["acc_list"]["acc_type"]: record["acc_list"]["data"]}
    elif len(data) == _OLD_BYTES:
        record = units = _decode_old(data)
    else:
        raise ValueError(f"its overflow record has neither the magic number nor {_OLD_BYTES} bytes")
    for unit in [unit for unit in units if _status(units[unit])] or list(units)[-1:]:
        yield {
            "unit": unit,
            "stream_id": units[unit]["stream_id"],
            "task_id": units[unit]["task_id"],
            "status": _status(units[unit]),
            "record": json.dumps(record),
        }


def _decode_old(data: bytes) -> dict[str, Any]:
    return {
        unit: _words(data, info, [*_TASK, "pc_start", "para_base"]) | _words(data, status, fields)
        for unit, (info, status, fields) in _OLD_UNITS.items()
    }


def _decode_new(data: bytes) -> dict[str, Any]:
    magic, version, valid, kind, reserved, length = _unpack(_NEW_HEAD.format, data, 0)
    if kind >= len(_NEW_UNITS):
        raise ValueError(f"its overflow record has the unknown acc_type {kind}")
    unit, fields = _NEW_UNITS[kind]
    values = _words(data, _NEW_HEAD.size, [*_TASK, "context_id", *fields])
    if version == 1 and fields is _CORE:
        values["status"] = list(_unpack("<4Q", data, _NEW_HEAD.size + 8 * (len(values) - 1)))
    details = {"valid": valid, "acc_type": unit, "rsv": reserved, "data_len": length}
    return {"magic": hex(magic), "version": version, "acc_list": details | {"data": values}}


def _words(data: bytes, offset: int, fields: Sequence[str]) -> dict[str, Any]:
    values = zip(fields, _unpack(f"<{len(fields)}Q", data, offset), strict=True)
    return {name: hex(value) if name in _ADDRESSES else value for name, value in values}


def _unpack(layout: str, data: bytes, offset: int) -> tuple[int, ...]:
    if offset + struct.calcsize(layout) > len(data):
        raise ValueError(f"its overflow record is cut short, at {len(data)} bytes")
    return struct.unpack_from(layout, data, offset)


def _status(values: dict[str, Any]) -> int:
    """Of four status words, the first that is set."""
    words = values["status"] if isinstance(values["status"], list) else [values["status"]]
    return next(filter(None, words), 0)
