"""What an error's type and message say about memory. `error` is as in a trace's metadata."""

import builtins
import errno
import re
from typing import Any

from gpudebug.units import parse_bytes

# How allocators put it, and the names of their status codes.
_WORDS = re.compile(
    r"(?i:\bout of memory\b|\bcan(?:'t|not) allocate memory)|\bOOM when allocating|\bbad_alloc\b"
    r"|[A-Z]_(?:OUT_OF_MEMORY|ALLOC_FAILED)\b|ErrorMemoryAllocation\b"
)
_STATUS = re.compile(rf"RESOURCE_EXHAUSTED: Out of memory|\[Errno {errno.ENOMEM}\]")
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""")
_ON_HOST = re.compile(
    rf"^_?(Array)?MemoryError: ($|Unable to allocate)|CPUAllocator|\[Errno {errno.ENOMEM}\]"
    r"|^ArrowMemoryError"
)
_SIZE = re.compile(r"allocat\w+ (\d[\d,]*\.?\d*) ?(?:bytes|([KMGTP]iB))")
_BARE_SIZE = re.compile(r"alloc of size (\d+) failed")  # Arrow's


def is_out_of_memory(error: dict[str, Any] | None) -> bool:
    """Libraries raise a MemoryError, a RuntimeError or a type of their own."""
    if not error:
        return False
    kind, message = error.get("type", ""), error.get("message", "")
    if kind.endswith("MemoryError") or _STATUS.match(message):
        return True
    return bool(_WORDS.search(library_words(error)))


def library_words(error: dict[str, Any]) -> str:
    """The part of the message that can be a library's own account of a failure.

    Python's other errors, and anything in quotes, merely repeat the user's keys, names and values.
    """
    kind = error.get("type", "")
    if kind != "RuntimeError" and hasattr(builtins, kind):
        return ""
    return _QUOTED.sub("", error.get("message", ""))


def error_text(error: dict[str, Any] | None) -> str:
    return f"{error.get('type')}: {error.get('message', '')}" if error else ""


def memory_error(meta: dict[str, Any]) -> dict[str, Any]:
    """The out-of-memory error that ended the code, or that its last error was raised from."""
    error = meta.get("memory_error") or meta.get("error")
    return error if error and ("memory_error" in meta or is_out_of_memory(error)) else {}


def is_on_host(error: dict[str, Any]) -> bool:
    return bool(_ON_HOST.search(error_text(error)))


def requested_bytes(error: dict[str, Any]) -> int | None:
    if size := _BARE_SIZE.search(error_text(error)):
        return int(size[1])
    size = _SIZE.search(error_text(error))
    return parse_bytes(size[1].replace(",", "") + (size[2] or "")) if size else None
