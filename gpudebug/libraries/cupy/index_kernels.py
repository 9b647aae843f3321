"""Tests indices on the GPU with one launch each, and fetches the verdicts in batches."""

import functools
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpudebug.capture.calls.borrowed import Unreadable
from gpudebug.capture.probes.checks import ChecksProbe

BATCH = 1024
MAX_DELAY_S = 1.0

# A verdict is a count and three words. Each of those has an element's position above a third of
# its index, inverted. So an atomic maximum leaves all of the first bad element's index, and zeros
# mean that all is well.
_WORDS, _PART_BITS, _ALL_BITS = 4, 22, (1 << 64) - 1
_NOTE_BAD = f"""
    atomicAdd(&verdicts[at], 1ULL);
    for (int part = 0; part < {_WORDS - 1}; part++) {{
        unsigned long long bits = (unsigned long long)(long long)index >> {_PART_BITS} * part;
        bits = (unsigned long long)i << {_PART_BITS} | (bits & {(1 << _PART_BITS) - 1});
        atomicMax(&verdicts[at + 1 + part], ~bits);
    }}
"""
_TESTS = {
    "range": (
        "int64 least, uint64 size",
        "index < (S)0 ? (long long)index < least : (unsigned long long)index >= size",
    ),
    "lost": ("T given, T held", "!(given == held) && (given == given || held == held)"),
}


@dataclass(frozen=True, slots=True)
class Verdict:
    count: int  # of the elements that failed
    position: int  # of the first, in C order
    index: int  # its index


_Listener = Callable[[Verdict], None]


@functools.cache
def _kernel(test: str) -> Any:
    parameters, is_bad = _TESTS[test]
    return sys.modules["cupy"].ElementwiseKernel(
        f"S index, {parameters}, int64 at",
        "raw uint64 verdicts",
        f"if ({is_bad}) {{ {_NOTE_BAD} }}",
        f"gpudebug_index_{test}",
    )


class IndexKernels:
    """A listener is called only if its test fails, and may be called much later."""

    def __init__(self, checks: ChecksProbe) -> None:
        self._checks = checks
        self._lock = threading.RLock()
        self._batches: dict[int, tuple[Any, list[tuple[_Listener, bool]]]] = {}  # by device
        self._fetched_at = time.monotonic()

    def in_range(self, indices: Any, least: int, size: int, listener: _Listener) -> None:
        self._launch("range", listener, indices, least, size)

    def none_lost(self, indices: Any, given: Any, held: Any, listener: _Listener) -> None:
        self._launch("lost", listener, indices, given, held)

    def _launch(self, test: str, listener: _Listener, indices: Any, *operands: Any) -> None:
        cupy = sys.modules["cupy"]
        with self._lock, self._checks.scratch.allocating():
            if (device := cupy.cuda.runtime.getDevice()) not in self._batches:
                self._batches[device] = cupy.zeros(BATCH * _WORDS, "uint64"), []
                self._checks.calls.cuda.wait()  # other streams use it too
            verdicts, waiting = self._batches[device]
            _kernel(test)(indices, *operands, len(waiting) * _WORDS, verdicts)
            waiting.append((listener, indices.dtype.kind == "i"))
            if len(waiting) == BATCH or time.monotonic() - self._fetched_at > MAX_DELAY_S:
                self.fetch()

    def fetch(self) -> None:
        """Waits for the devices, if any test is outstanding."""
        with self._lock:
            for device, (verdicts, waiting) in list(self._batches.items()):
                if not waiting:
                    continue
                del self._batches[device]  # it is used again only if it is still all zeros
                try:
                    words = self._checks.calls.cuda.to_host(verdicts[: len(waiting) * _WORDS])
                except Unreadable as why:
                    self._checks.log.leave_out(f"the latest indices, which cannot be read {why}")
                    continue
                rows = words.reshape(-1, _WORDS)
                for row in (failed := rows[:, 0].nonzero()[0]):
                    listener, is_signed = waiting[row]
                    listener(_decoded(rows[row].tolist(), is_signed))
                if not failed.size:
                    self._batches[device] = verdicts, []
            self._fetched_at = time.monotonic()

    def close(self) -> None:
        self.fetch()
        self._batches.clear()


def _decoded(words: list[int], is_signed: bool) -> Verdict:
    count, *inverted = words
    parts = [divmod(word ^ _ALL_BITS, 1 << _PART_BITS) for word in inverted]
    index = sum(bits << _PART_BITS * n for n, (_, bits) in enumerate(parts))
    return Verdict(count, parts[0][0], index - (1 << 64) * (is_signed and index >> 63))
