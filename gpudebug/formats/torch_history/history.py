"""Turns history entries into events and table rows, a stretch at a time."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.memory.ranges import HeldRanges, Range
from gpudebug.formats.torch_history.stacks import NO_STACK, DescribeFile, Stacks
from gpudebug.formats.torch_history.state import (
    FREES,
    SEGMENT_ACTIONS,
    State,
    segment_change,
    size,
    unsigned,
)
from gpudebug.store.events import Action
from gpudebug.store.imported import EVENT, TABLES
from gpudebug.store.schema import Schema
from gpudebug.store.tables.memory import LANES, OLDER_BLOCKS, POOLS, RESERVED, STACKS
from gpudebug.store.tables.segments import DEVICE_FREE, SEGMENT_CHANGES

Rows = dict[Schema, list[dict[str, Any]]]


class History:
    """Converts the entries of PyTorch's allocator history, and tracks the live blocks.

    `origin_ns` is the Unix time of time 0. Without it, an event's time is its `seq`.
    """

    def __init__(self, describe_file: DescribeFile, origin_ns: int | None) -> None:
        self._origin_ns = origin_ns
        self._rows: Rows = {table: [] for table in TABLES}
        self._events: list[tuple[int, ...]] = []
        self._stacks = Stacks(self._rows[STACKS], describe_file)
        self._seq = self._time_ns = 0
        self._pool_ids: dict[int, int] = {}
        self._lane_ids: dict[tuple[int, int], int] = {}
        # By device. A live block's address gives its size and lane.
        self._live: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
        self._ranges: dict[int, HeldRanges] = defaultdict(HeldRanges)

    def begin(self, device: int, state: State, **counts: int) -> None:
        """Records what the device held before its first entry. `counts` are columns of its pool."""
        if not (state.blocks or state.ranges.total_bytes or counts):
            return
        self._pool_id(device, **counts)
        for address, block in state.blocks.items():
            lane_id, stack_id = self._lane_id(device, block.stream), self._stacks.of(block.frames)
            self._live[device][address] = block.nbytes, lane_id
            self._rows[OLDER_BLOCKS].append(
                {
                    "lane_id": lane_id,
                    "address": address,
                    "nbytes": block.nbytes,
                    "stack_id": stack_id,
                }
            )
        self._change_segments(device, state.ranges.segments(), True)

    def jump_to(self, device: int, state: State) -> None:
        """After entries were lost, adds the fewest events that lead to this state."""
        live = self._live[device]
        for address, (nbytes, _) in list(live.items()):
            if address not in state.blocks or state.blocks[address].nbytes != nbytes:
                self._free(device, address)
        old, new = set(self._ranges[device].segments()), set(state.ranges.segments())
        self._change_segments(device, sorted(old - new), False)
        self._change_segments(device, sorted(new - old), True)
        for address, block in state.blocks.items():
            if address not in live:
                stack_id = self._stacks.of(block.frames)
                self._allocate(device, address, block.nbytes, block.stream, stack_id)

    def in_order(self, entries: Mapping[int, Sequence[Any]]) -> Iterator[tuple[int, Any]]:
        """Each device's entries, as (device, entry): by time, or else device after device."""
        labelled = [zip(repeat(device), own) for device, own in entries.items() if own]
        if self._origin_ns is None or len(labelled) < 2:
            return chain(*labelled)
        return heapq.merge(*labelled, key=lambda item: index(item[1]["time_us"]))

    def advance(self, entry: Any) -> None:
        """Moves the clock on to this entry's time."""
        if self._origin_ns is not None:
            self._time_ns = max(self._time_ns, index(entry["time_us"]) * 1000 - self._origin_ns)

    def add(self, device: int, entry: Any) -> None:
        action = entry["action"]
        if action == "free_requested":
            return
        self.advance(entry)
        if action == "alloc":
            stream = unsigned(entry.get("stream", 0))
            stack_id = self._stacks.of_next_allocation(entry.get("frames"))
            self._allocate(device, unsigned(entry["addr"]), size(entry["size"]), stream, stack_id)
        elif action in FREES:
            self._free(device, unsigned(entry["addr"]))
        elif action in SEGMENT_ACTIONS:
            changed, held = segment_change(entry)
            self._change_segments(device, [changed], held)
        elif action == "oom":
            if "device_free" in entry:
                self._add_timed_row(DEVICE_FREE, free_bytes=size(entry["device_free"]))
            lane_id = self._lane_id(device, unsigned(entry.get("stream", 0)))
            stack_id = self._stacks.of_next_allocation(entry.get("frames"))
            nbytes = min(unsigned(entry["size"]), 2**63 - 1)
            self._add_event(Action.FAILURE, lane_id, 0, nbytes, stack_id)

    def take(self) -> tuple[NDArray[Any], Rows]:
        """Returns the events and rows added since the last call. The snapshot can then be freed."""
        events, rows = np.array(self._events, EVENT), {t: r.copy() for t, r in self._rows.items()}
        self._events.clear()
        for added in self._rows.values():
            added.clear()
        self._stacks.forget_objects()
        return events, rows

    def _allocate(self, device: int, address: int, nbytes: int, stream: int, stack_id: int) -> None:
        self._free(device, address)  # in case the history left that free out
        lane_id = self._lane_id(device, stream)
        self._live[device][address] = nbytes, lane_id
        self._add_event(Action.ALLOCATE, lane_id, address, nbytes, stack_id)

    def _free(self, device: int, address: int) -> None:
        if block := self._live[device].pop(address, None):
            self._add_event(Action.FREE, block[1], address, block[0], NO_STACK)

    def _change_segments(self, device: int, changes: Iterable[Range], held: bool) -> None:
        ranges, changed_any = self._ranges[device], False
        for changed in changes:
            ranges.apply(changed, held)
            row = changed._asdict() | {"pool_id": self._pool_id(device), "held": held}
            self._add_timed_row(SEGMENT_CHANGES, **row)
            changed_any = True
        if changed_any:
            pool_id = self._pool_id(device)
            self._add_timed_row(RESERVED, pool_id=pool_id, reserved_bytes=ranges.total_bytes)

    def _add_event(self, action: int, lane_id: int, address: int, nbytes: int, stack: int) -> None:
        self._events.append((self._now_ns(), action, lane_id, address, nbytes, stack))
        self._seq += 1

    def _add_timed_row(self, table: Schema, **row: Any) -> None:
        self._rows[table].append({"seq": self._seq, "time_ns": self._now_ns(), **row})

    def _now_ns(self) -> int:
        return self._seq if self._origin_ns is None else self._time_ns

    def _pool_id(self, device: int, **counts: int) -> int:
        if device not in self._pool_ids:
            self._pool_ids[device] = len(self._pool_ids)
            space = {"device": f"cuda:{device}", "allocator": "torch", "memory": "device"}
            self._rows[POOLS].append({**space, "pool": "default", **counts})
        return self._pool_ids[device]

    def _lane_id(self, device: int, stream: int) -> int:
        if (device, stream) not in self._lane_ids:
            self._lane_ids[device, stream] = len(self._lane_ids)
            self._rows[LANES].append({"pool_id": self._pool_id(device), "stream": stream})
        return self._lane_ids[device, stream]


def segments_by_device(segments: Iterable[Any]) -> dict[int, list[Any]]:
    by_device = defaultdict(list)
    for segment in segments:
        by_device[unsigned(segment.get("device", 0))].append(segment)
    return by_device
