"""The owners of memory that arrays only borrow, as from `np.frombuffer` or an Arrow column."""

import array
import ctypes
import gc
import io
import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpudebug.heap import inert

# Their memory goes when they do.
SELF_CONTAINED = (bytes, bytearray, array.array)
ARROW_TYPES = (pa.Table, pa.RecordBatch, pa.ChunkedArray, pa.Array, pa.Buffer)
_FLAT_TYPES = (*SELF_CONTAINED, mmap.mmap)
OWNER_TYPES = (*_FLAT_TYPES, *ARROW_TYPES)
_STREAM_EXPORT = type(io.BytesIO().getbuffer().obj)
MIN_MATCHED_BYTES = 64 << 10  # for less, no owner is looked for by its address


class Loan(NamedTuple):
    """An object that keeps a borrowed range alive."""

    node: int
    address: int
    nbytes: int
    is_owner: bool  # false: it may itself have the memory from elsewhere


def lender(borrower: NDArray[Any]) -> Any:
    """What an array has its memory from, through any arrays and memoryviews."""
    base: Any = borrower
    with suppress(ValueError):  # a released memoryview
        while inert.is_a(base, (np.ndarray, memoryview)):
            base = base.obj if type(base) is memoryview else inert.field(np.ndarray, "base", base)
    return gc.get_referents(base)[-1] if type(base) is _STREAM_EXPORT else base


def is_mapping(borrower: NDArray[Any]) -> bool:
    return inert.is_a(lender(borrower), mmap.mmap)


def loans(
    objects: list[Any], borrowed: NDArray[np.int64], stream_nodes: list[int]
) -> Iterator[Loan]:
    """`borrowed` has a row per array: its node, and the address and size of its memory."""
    lenders = [lender(objects[node]) for node in borrowed[:, 0].tolist()]
    if ids := [id(each) for each in lenders if each is not None]:
        nodes = np.flatnonzero(np.isin(np.fromiter(map(id, objects), np.int64, len(objects)), ids))
        keepers = {id(objects[node]): [node] for node in nodes.tolist()}
        for node in stream_nodes:
            keepers.setdefault(_id_of_contents(objects[node]), []).append(node)
        for each, (_, address, nbytes) in zip(lenders, borrowed.tolist(), strict=True):
            is_owner = inert.is_a(each, (*SELF_CONTAINED, io.BytesIO))
            yield from (Loan(node, address, nbytes, is_owner) for node in keepers.get(id(each), ()))


def _id_of_contents(stream: io.BytesIO) -> int:
    """Its first field is a `bytes`, which the collector is not shown and its methods may copy."""
    return ctypes.c_size_t.from_address(id(stream) + object.__basicsize__).value


def loans_by_address(
    objects: list[Any], borrowed: NDArray[np.int64], owner_nodes: list[int]
) -> Iterator[Loan]:
    """Arrow and PyTorch share memory in C++, so no reference leads from a borrower to the owner."""
    starts = np.sort(borrowed[borrowed[:, 2] >= MIN_MATCHED_BYTES, 1])
    for node in owner_nodes if len(starts) else ():
        for address, nbytes in _ranges(objects[node]):
            first, last = np.searchsorted(starts, [address, address + nbytes])
            if last > first:
                yield Loan(node, address, nbytes, is_owner=True)


def _ranges(owner: Any) -> list[tuple[int, int]]:
    if not inert.is_a(owner, _FLAT_TYPES):
        return [(buffer.address, buffer.size) for buffer in _arrow_buffers(owner)]
    if type(owner) in _FLAT_TYPES:  # a subclass could run the user's code
        with suppress(ValueError), memoryview(owner) as view:  # a closed mapping
            if view.nbytes >= MIN_MATCHED_BYTES:
                return [(np.frombuffer(view, np.uint8).ctypes.data, view.nbytes)]
    return []


def _arrow_buffers(value: Any) -> Iterator[Any]:
    if inert.field(type, "__module__", type(value)) != "pyarrow.lib":  # a subclass of the user's
        return
    if isinstance(value, pa.Buffer):
        yield value
    elif isinstance(value, pa.Array):
        yield from (buffer for buffer in value.buffers() if buffer is not None)
    # `to_pandas(self_destruct=True)` leaves a table that crashes when it is read.
    elif isinstance(value, pa.ChunkedArray) or value._is_initialized():
        for part in value.chunks if isinstance(value, pa.ChunkedArray) else value.columns:
            yield from _arrow_buffers(part)
