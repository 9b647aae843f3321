"""Inspects the live objects, pools and devices of this process."""

from gpudebug.heap.releasing import release
from gpudebug.heap.search import holders

__all__ = ["holders", "release"]
