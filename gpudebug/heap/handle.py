"""What each library's part of the search reports."""

from typing import NamedTuple


class Handle(NamedTuple):
    """An object that keeps a range of memory alive: an array, a pointer, a storage."""

    node: int
    address: int
    nbytes: int
    shown_bytes: int  # less than `nbytes` for a view
    space: tuple[str, str, str]  # device, allocator, memory
    owns: bool  # false where the memory is borrowed from another library
    pooled: bool
    step: str = ""  # from the object to the memory, where that is not the object's own
    recorded_as: int = 0  # what recordings have in place of the address, if they lack that


class Part(NamedTuple):
    """An object that is best named through its owner, as a weight is through its model."""

    owner: int  # a node
    steps: tuple[str | int, ...]  # what follows the owner's path; a node stands for its own path
