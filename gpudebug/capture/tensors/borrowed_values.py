"""The values of a host array whose memory may be gone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.analysis.tensors.nonfinite.calls import CHUNK_ELEMENTS, HostValues
from gpudebug.analysis.tensors.statistics import Statistics, host_statistics
from gpudebug.capture.calls.borrowed import copy_of, is_borrowed, refuse_if_vast
from gpudebug.store.tensors.pieces import views

MAX_HOST_COPY_BYTES = 64 * 2**20


class BorrowedValues(HostValues):
    """Each method may raise Unreadable."""

    __slots__ = ()

    def chunks(self) -> Iterator[NDArray[Any]]:
        rest = np.empty(0, self.array.dtype)
        for piece in views(self.array, CHUNK_ELEMENTS):
            rest = np.concatenate([rest, copy_of(piece).ravel()], dtype=rest.dtype)
            if len(rest) >= CHUNK_ELEMENTS:
                yield rest[:CHUNK_ELEMENTS]
                rest = rest[CHUNK_ELEMENTS:]
        if len(rest):
            yield rest

    def at(self, index: int) -> Any:
        position: Any = (*np.unravel_index(index, self.array.shape), ...)
        return copy_of(self.array[position])[()]

    def statistics(self) -> Statistics:
        if self.array.nbytes <= MAX_HOST_COPY_BYTES:
            return host_statistics(copy_of(self.array))
        # Too large to hold twice, so it is measured in place once all of it has proved readable.
        for piece in views(self.array, CHUNK_ELEMENTS):
            copy_of(piece)
        return host_statistics(self.array)

    def copy(self) -> HostValues:
        return HostValues(copy_of(self.array), is_copy=True)


def values_of(array: NDArray[Any]) -> HostValues:
    """May raise Unreadable."""
    refuse_if_vast(array)
    return (BorrowedValues if is_borrowed(array) else HostValues)(np.asarray(array))
