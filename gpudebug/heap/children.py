"""The processes that this one has started, and the memory that is their own.

It does not use psutil, which calls the builtin `open`: a test that has mocked that would get our
calls from the background.
"""

import mmap
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpudebug.heap.process import sizes_in

_PROC = Path("/proc")


class Child(NamedTuple):
    pid: int
    cpu_s: float
    resident_bytes: int


def descendants() -> list[Child]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # this reaps nothing
    except ChildProcessError:
        return []
    by_parent = defaultdict(list)
    for name in filter(str.isdecimal, (entry.name for entry in _PROC.iterdir())):
        with suppress(OSError, IndexError):  # it has just ended
            fields = (_PROC / name / "stat").read_bytes().rpartition(b")")[2].split()
            cpu_s = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            child = Child(int(name), cpu_s, int(fields[21]) * mmap.PAGESIZE)
            by_parent[int(fields[1])].append(child)
    found = by_parent.pop(os.getpid(), [])
    for child in found:
        found += by_parent.pop(child.pid, [])
    return found


def own_bytes(pid: int) -> int:
    """What ending it would free. A fork shares the rest with its parent."""
    with suppress(OSError):
        sizes = sizes_in(f"{_PROC}/{pid}/smaps_rollup")
        return min(sizes.get(b"Private_Dirty", 0), sizes.get(b"Anonymous", 0))
    return 0


def name_of(pid: int) -> str:
    """The package or the program that it runs. Its arguments may be secret, so they stay out."""
    with suppress(OSError):
        command = (_PROC / str(pid) / "cmdline").read_bytes()
        if command == (_PROC / "self" / "cmdline").read_bytes():
            return "fork"
        words = command.decode(errors="replace").split("\0")
        program = (_PROC / str(pid) / "comm").read_bytes().decode(errors="replace").strip()
        if program.startswith("python") and "-m" in words[:-1]:
            return words[words.index("-m") + 1].partition(".")[0]
        is_spawned = any(word.startswith("from multiprocessing.") for word in words)
        return "multiprocessing" if is_spawned else program
    return ""
