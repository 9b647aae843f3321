"""The process's own figures for its host memory, whichever library took it."""

import ctypes
import os
import re
import resource
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

STATUS = "/proc/self/status"
_SIZE = re.compile(rb"^(\w+):\s+(\d+) kB$", re.MULTILINE)
_WRITABLE = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw", re.MULTILINE)
# A mapping of no file, or of one that exists only in memory, and how much of it is resident.
_ANONYMOUS = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) rw.. \S+ \S+ \d+ *(?:|\[anon.*|/dev/zero.*|/dev/shm/[^/\n]*"
    rb"|/memfd:.*|/SYSV.*|\[heap\])\n(?:.*\n)*?Rss: +(\d+)",
    re.MULTILINE,
)
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


_mallinfo = getattr(ctypes.PyDLL(None), "mallinfo2", None)  # glibc 2.33 and later
if _mallinfo:
    _mallinfo.restype = _MallocInfo
# False where another malloc has taken glibc's place, which then counts nothing.
COUNTS_MALLOC = bool(_mallinfo and _mallinfo().arena)


class Figures(NamedTuple):
    """In bytes. The allocators are malloc, which most libraries use, and Arrow's pool."""

    allocated: int = 0  # what the allocators have handed out; exact, whether touched or not
    reserved: int = 0  # the same, with the slack that they may keep
    resident: int = 0  # touched pages that belong to no file, in memory or in swap


def figures() -> Figures:
    allocated = reserved = 0
    if _mallinfo:
        info = _mallinfo()
        allocated, reserved = info.uordblks + info.hblkhd, info.arena + info.hblkhd
    if (arrow := pa.default_memory_pool()).backend_name != "system":
        allocated += arrow.bytes_allocated()
        reserved += arrow.max_memory() or 0
    return Figures(allocated, reserved, resident_bytes())


def resident_bytes() -> int:
    sizes = sizes_in(STATUS)
    return sum(sizes.get(name, 0) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))


class HighWater(NamedTuple):
    """The kernel's record of the resident size, mapped files included."""

    highest_bytes: int  # since the process began
    current_bytes: int
    touched_bytes: int  # a page for each page fault so far


def high_water() -> HighWater:
    sizes, faults = sizes_in(STATUS), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    touched = faults * os.sysconf("SC_PAGESIZE")
    return HighWater(sizes.get(b"VmHWM", 0), sizes.get(b"VmRSS", 0), touched)


def mappings() -> bytes:
    """The address space as it is now, for `resident_since`. This is quick, as it counts no page."""
    return Path("/proc/self/maps").read_bytes()


def resident_since(earlier: bytes) -> int:
    """The resident bytes in memory that was mapped after `earlier = mappings()`."""
    old = [(int(start, 16), int(end, 16)) for start, end in _WRITABLE.findall(earlier)]
    ends = [end for _, end in old]
    total = 0
    for first, last, resident_kib in _ANONYMOUS.findall(Path("/proc/self/smaps").read_bytes()):
        start, end = int(first, 16), int(last, 16)
        near = old[bisect_right(ends, start) : bisect_right(ends, end) + 1]
        known = sum(max(min(end, high) - max(start, low), 0) for low, high in near)
        total += min(int(resident_kib) << 10, end - start - known)
    return total


def sizes_in(path: str) -> dict[bytes, int]:
    """The bytes by name in a file such as /proc/meminfo."""
    text = Path(path).read_bytes()
    return {name: int(kib) << 10 for name, kib in _SIZE.findall(text)}
