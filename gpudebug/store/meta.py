"""Checks metadata that comes from a file, so that no reader of `Trace.meta` has to."""

from typing import Any

_Rule = type | range | dict[Any, Any]  # in a dictionary, the key `...` stands for any other key

_INT64 = range(-(2**63), 2**63)
_ERROR = {"type": str, "message": str, "filename": str, "lineno": _INT64}
_RULES: _Rule = {
    **dict.fromkeys(["origin", "title", "filename", "status", "write_error", "cell_key"], str),
    **dict.fromkeys(["started_ns", "duration_ns", "clock_start_ns", "dropped_events"], _INT64),
    **dict.fromkeys(["ready_ns", "copied_bytes"], _INT64),
    **dict.fromkeys(["host", "folder", "notebook", "kernel"], str),
    "thread": _INT64,
    **dict.fromkeys(["rank", "world_size"], _INT64),
    **dict.fromkeys(["job", "unsaved_in"], str),
    "cut_off": bool,
    "spare_disk_bytes": _INT64,
    "timed": bool,
    **dict.fromkeys(["error", "memory_error", "cuda_error"], _ERROR),
    "versions": {...: str},
    "calls": {
        "calls": _INT64,
        "stopped": str,
        "snapshots": {...: _INT64},
        "skipped": {...: _INT64},
    },
}


def checked_meta(meta: Any) -> dict[str, Any]:
    """Any key may be absent or unknown. Raises ValueError for one with an impossible value."""
    return dict(_checked(meta, _RULES, "meta"))


def where_it_ran(meta: dict[str, Any]) -> str:
    """Completes "It ran in ..."."""
    if "notebook" in meta:
        return str(meta["notebook"])
    if meta.get("filename", "").startswith("/"):
        return str(meta["filename"])
    what = "a notebook" if "execution_count" in meta or "kernel" in meta else "a process"
    return f"{what} in {meta['folder']}" if "folder" in meta else what


def _checked(value: Any, rule: _Rule, name: str) -> Any:
    if isinstance(rule, range):
        if not (isinstance(value, int) and value in rule):
            raise ValueError(f"its {name} is not a 64-bit integer")
    elif isinstance(rule, type):
        if not isinstance(value, rule):
            raise ValueError(f"its {name} is not of type {rule.__name__}")
    else:
        return {
            key: _checked(item, rule.get(key if key in rule else ..., object), f"{name}.{key}")
            for key, item in _checked(value, dict, name).items()
            if item is not None
        }
    return value
