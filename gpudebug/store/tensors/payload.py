"""Where one tensor's bytes lie in a file, and how to see them as an array."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpudebug.store.tables.tensors import parse_shape, shape_text
from gpudebug.store.tensors import layouts
from gpudebug.store.tensors.dtypes import parse_dtype
from gpudebug.store.tensors.layouts import Shape
from gpudebug.store.trace import map_file

MAP_FROM_BYTES = 64 << 10


@dataclass(frozen=True)
class Payload:
    """The fields mean what the same columns of TENSORS do."""

    dtype: str
    shape: Shape
    offset: int
    layout: str = ""
    stored_shape: Shape | None = None
    groups: int = 0
    note: str = ""

    @property
    def nbytes(self) -> int:
        """As stored, padding included."""
        return math.prod(self.stored_shape or self.shape) * parse_dtype(self.dtype).itemsize

    def columns(self) -> dict[str, Any]:
        """Its part of a row of TENSORS."""
        return {
            "dtype": self.dtype,
            "shape": shape_text(self.shape),
            "nbytes": math.prod(self.shape) * parse_dtype(self.dtype).itemsize,
            "offset": self.offset,
            "layout": self.layout,
            "stored_shape": "" if self.stored_shape is None else shape_text(self.stored_shape),
            "groups": self.groups,
            "note": self.note,
        }

    @classmethod
    def of_row(cls, row: Mapping[Any, Any]) -> "Payload":
        stored = parse_shape(row["stored_shape"]) if row["stored_shape"] else None
        shape, offset, groups = parse_shape(row["shape"]), int(row["offset"]), int(row["groups"])
        return cls(row["dtype"], shape, offset, row["layout"], stored, groups, row["note"])

    def stored(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        """A view of `data`, in the device's layout."""
        if not 0 <= self.offset <= len(data) - self.nbytes:
            raise ValueError(
                f"the tensor ends at byte {self.offset + self.nbytes:,}, but there are "
                f"only {len(data):,}"
            )
        shape = self.stored_shape or self.shape
        return np.ndarray(shape, parse_dtype(self.dtype), data, self.offset)

    def logical(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        """A view of `data`, unless the layout is a blocked one."""
        if self.stored_shape is None:
            return self.stored(data)
        return layouts.to_logical(self.stored(data), self.layout, self.shape, self.groups)


def file_bytes(path: Path, offset: int = 0, size: int | None = None) -> NDArray[np.uint8]:
    """A file's bytes, read-only.

    Small files are read rather than mapped, because each mapping holds a descriptor and dumps have
    thousands of tiny files.
    """
    size = path.stat().st_size - offset if size is None else size
    if size >= MAP_FROM_BYTES:
        return map_file(path, offset, size)
    with path.open("rb") as file:
        file.seek(offset)
        return np.frombuffer(file.read(size), np.uint8)
