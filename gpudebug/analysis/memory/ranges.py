"""The address ranges that an allocator holds from the driver."""

from collections import Counter, defaultdict
from typing import NamedTuple


class Range(NamedTuple):
    """A range of addresses that was taken from the driver for one stream."""

    address: int
    nbytes: int
    stream: int
    expandable: bool


class HeldRanges:
    """One pool's ranges, updated as it takes them from the driver and gives them back."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._fixed: dict[int, Range] = {}
        # By stream: +1 at each address where expandable memory begins, -1 where it ends.
        self._edges: dict[int, Counter[int]] = defaultdict(Counter)

    def apply(self, changed: Range, held: bool) -> None:
        if changed.expandable:
            sign = 1 if held else -1
            self._edges[changed.stream][changed.address] += sign
            self._edges[changed.stream][changed.address + changed.nbytes] -= sign
            self.total_bytes += sign * changed.nbytes
            return
        if replaced := self._fixed.pop(changed.address, None):
            self.total_bytes -= replaced.nbytes
        if held:
            self._fixed[changed.address] = changed
            self.total_bytes += changed.nbytes

    def segments(self) -> list[Range]:
        """The ranges in order of address. Expandable ranges that touch are joined into one."""
        found = list(self._fixed.values())
        for stream, edges in self._edges.items():
            level = start = 0
            for address, step in sorted(edges.items()):
                if level <= 0 < level + step:
                    start = address
                elif level + step <= 0 < level:
                    found.append(Range(start, address - start, stream, True))
                level += step
        return sorted(found)
