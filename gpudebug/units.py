"""Sizes, durations and counts as people write them."""

import re
import time
from collections.abc import Sequence

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?(b?)\s*", re.IGNORECASE)


def format_bytes(nbytes: float) -> str:
    size, unit = abs(float(nbytes)), 0
    while size >= 1023.95 and unit < len(_BYTE_UNITS) - 1:
        size, unit = size / 1024, unit + 1
    sign = "-" if nbytes < 0 else ""
    return f"{sign}{size:.{1 if unit else 0}f} {_BYTE_UNITS[unit]}"


def format_bytes_since(nbytes: int, start_bytes: int) -> str:
    """With the change, where the size alone would hide it: "1.6 GiB (+34.0 MiB)"."""
    change = nbytes - start_bytes
    if not 0 < abs(change) < start_bytes / 10:
        return format_bytes(nbytes)
    return f"{format_bytes(nbytes)} ({'+' * (change > 0)}{format_bytes(change)})"


def parse_bytes(size: str | float) -> int:
    """`512`, `"2 GiB"`, `"2G"` (both powers of 1024) or `"2GB"` (powers of 1000), in bytes."""
    if not isinstance(size, str):
        return int(size)
    match = _SIZE.fullmatch(size)
    if not match:
        raise ValueError(f"{size!r} is not a size; write it like 512, 100MB or 1.5GiB")
    number, prefix, binary, suffix = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix and not binary else 1024) ** power)


def format_duration(nanoseconds: float) -> str:
    for unit, scale in (("h", 3.6e12), ("min", 6e10), ("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(nanoseconds) >= scale:
            value = nanoseconds / scale
            return f"{value:.{0 if abs(value) >= 100 else 1}f} {unit}"
    return f"{nanoseconds:.0f} ns"


def format_float(number: float, digits: int) -> str:
    """With more than `digits` where those would make it look whole: 0.99996 is not 1."""
    while (text := f"{number:.{digits}g}").lstrip("-").isdecimal() and float(text) != number:
        digits += 1
    return text


def format_time(unix_ns: int) -> str:
    """In the reader's own time zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_ns // 10**9))


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_few(items: Sequence[object], most: int) -> str:
    """Such as "a, b, ..."."""
    return ", ".join([*map(str, items[:most]), *["..."] * (len(items) > most)])


def format_line(filename: str, lineno: int) -> str:
    """`In[3] line 2` or `train.py line 40`: a file goes by its last component."""
    return f"{filename.rpartition('/')[2]} line {lineno}" if filename else "(no Python line)"
