"""What one device's allocator holds: read from a snapshot, or worked out for an earlier time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import index
from typing import Any, NamedTuple

from gpudebug.analysis.memory.ranges import HeldRanges, Range

# `free_requested` is left out: a block that another stream still uses is not free yet.
FREES = ("free_completed", "free")
SEGMENT_ACTIONS = ("segment_alloc", "segment_map", "segment_free", "segment_unmap")


class Block(NamedTuple):
    nbytes: int  # as requested
    stream: int
    frames: Any


@dataclass
class State:
    """The live blocks and the reserved address ranges of one device at one moment."""

    blocks: dict[int, Block] = field(default_factory=dict)  # by address
    ranges: HeldRanges = field(default_factory=HeldRanges)

    @classmethod
    def after(cls, segments: Iterable[Any]) -> "State":
        state = cls()
        for segment in segments:
            address, stream = unsigned(segment["address"]), unsigned(segment.get("stream", 0))
            expandable = segment.get("is_expandable") is True
            state.ranges.apply(
                Range(address, size(segment["total_size"]), stream, expandable), True
            )
            for block in segment["blocks"]:
                address = unsigned(block.get("address", address))
                if block["state"] != "inactive":
                    old = (block.get("history") or [{}])[0]  # files from before PyTorch 2.1
                    nbytes = block.get("requested_size") or old.get("real_size") or block["size"]
                    frames = block.get("frames") or old.get("frames")
                    state.blocks[address] = Block(size(nbytes), stream, frames)
                address += size(block["size"])
        return state

    @classmethod
    def before(cls, segments: Iterable[Any], entries: Sequence[Any]) -> "State":
        state = cls.after(segments)
        for entry in reversed(entries):
            action = entry["action"]
            if action == "alloc":
                state.blocks.pop(unsigned(entry["addr"]), None)
            elif action in FREES:  # its frames are those of the free, or may be
                block = Block(size(entry["size"]), unsigned(entry.get("stream", 0)), None)
                state.blocks[unsigned(entry["addr"])] = block
            elif action in SEGMENT_ACTIONS:
                changed, held = segment_change(entry)
                state.ranges.apply(changed, not held)
        return state


def segment_change(entry: Any) -> tuple[Range, bool]:
    action, stream = entry["action"], unsigned(entry.get("stream", 0))
    changed = Range(unsigned(entry["addr"]), size(entry["size"]), stream, action.endswith("map"))
    return changed, action in ("segment_alloc", "segment_map")


def unsigned(number: Any) -> int:
    """Addresses and streams are written as signed 64-bit numbers."""
    return index(number) % 2**64


def size(number: Any) -> int:
    if not 0 <= index(number) < 2**50:
        raise ValueError(f"{number} is not a size in bytes")
    return index(number)
