"""The arrays inside pandas, xarray, sparse and masked containers, with the names of their elements.

Nothing here imports those libraries, or loads data that they have not.
"""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpudebug.analysis.tensors.nonfinite.calls import Labels
from gpudebug.capture.calls.memory import is_array
from gpudebug.heap.inert import literal, loaded

MAX_OBJECTS = 10_000_000  # of one array
MAX_LABELS = 1000  # of one axis, that are kept with its values
_FLOATS = {float, np.float64, np.float32, np.float16}


class Part(NamedTuple):
    """One array of a container."""

    array: Any  # or some other kind of data, which cannot be read
    labels: Labels | None = None
    mask: Any = None  # true where the array's values mean nothing


class Axis(NamedTuple):
    key: Hashable  # the same for axes that the library aligns
    title: str
    labels: Any  # a pandas Index, or None


@dataclass(frozen=True, eq=False)
class AxisLabels:
    """The `Labels` of pandas and xarray."""

    make_axes: Callable[[], list[Axis]]
    variable: str = ""  # of a Dataset
    series: Hashable = None  # its name
    others: Sequence[Any] = ()  # of a table, the blocks that are not numbers

    @property
    def has_rows(self) -> bool:
        return any(axis.key is _ROWS for axis in self.make_axes())

    @property
    def has_keyed_columns(self) -> bool:
        across = (axis.labels for axis in self.make_axes() if axis.key is _COLUMNS)
        return any(labels.names[-1] is not None for labels in across)

    def has_row(self, other: Labels, row: int) -> bool:
        if not (isinstance(other, AxisLabels) and self.has_rows and other.has_rows):
            return True
        return other.make_axes()[0].labels[row] in self.make_axes()[0].labels

    def columns(self) -> list[Hashable]:
        across = [axis.labels for axis in self.make_axes() if axis.key is _COLUMNS]
        own = self.variable or self.series
        return list(across[0]) if across else [] if own is None else [own]

    def summarised(self, other: Labels, marks: Any) -> Any:
        if not isinstance(other, AxisLabels):
            return None
        own, theirs = self.make_axes(), other.make_axes()
        if self.has_rows and len(theirs) == 2:  # a value for each column, or each pair of them
            index, (rows, columns) = own[0].labels, (axis.labels for axis in theirs)
            is_by_column = all(name in index for name in columns) and not index.equals(rows)
            if not (is_by_column and own[-1].labels.equals(index)):
                return None
            marked = set(columns[marks.any(axis=0)])  # `isin` fails on labels of unlike types
            had = np.array([name in marked for name in index], bool)
            return had if len(own) == 1 else had | had[:, None]
        kept = [at for a in own for at, b in enumerate(theirs) if _is_same_axis(a, b)]
        if not 0 < len(kept) == len(own) < len(theirs):
            return None
        in_front = np.moveaxis(marks, kept, range(len(kept)))
        return in_front.any(axis=tuple(range(len(kept), marks.ndim)))

    def blank_rows(self) -> Any:
        return blank_rows(self.others) if self.others else None

    def text(self, position: tuple[int, ...], with_name: bool = False) -> str:
        parts = [_label_text(axis, at) for axis, at in zip(self.make_axes(), position, strict=True)]
        if with_name and self.series is not None:
            parts.append(f"column={_value_text(self.series)}")
        return ", ".join(parts) + (f" of {self.variable!r}" if self.variable else "")

    def around(self, position: tuple[int, ...]) -> list[tuple[str, int, list[str]]]:
        found, padded = [], itertools.chain(position, itertools.repeat(0))
        for axis, at in zip(self.make_axes(), padded, strict=False):
            labels = () if axis.labels is None else axis.labels
            start = max(min(at - MAX_LABELS // 2, len(labels) - MAX_LABELS), 0)
            found.append((axis.title, start, list(map(_value_text, labels[start:][:MAX_LABELS]))))
        return found

    def find(self, other: Labels, position: tuple[int, ...]) -> tuple[int, ...] | None:
        if not isinstance(other, AxisLabels):
            return None
        if self.variable and other.variable and self.variable != other.variable:
            raise KeyError(other.variable)
        theirs = {
            axis.key: (axis, at) for axis, at in zip(other.make_axes(), position, strict=True)
        }
        own = self.make_axes()
        if len(own) == 1 < len(theirs) and own[0].key is _ROWS:
            return None  # a Series goes along either axis of a DataFrame
        found = [_locate(axis, *theirs[axis.key]) if axis.key in theirs else None for axis in own]
        return None if None in found else tuple(at or 0 for at in found)

    def matches(self, other: Labels) -> bool:
        mine, theirs = self.make_axes(), other.make_axes() if isinstance(other, AxisLabels) else []
        return len(mine) == len(theirs) and all(map(_is_same_axis, mine, theirs))


@dataclass(frozen=True, eq=False)
class SparseLabels:
    """Gives the row and column of a stored value."""

    size: int  # how many values are stored
    coordinates: tuple[Any, ...] = ()  # for each axis, or else the indices alone
    starts: Any = None  # of each row, or of each column
    by_column: bool = False
    offsets: Any = None  # of its diagonals
    structure: tuple[type, dict[str, Any]] = (object, {})  # the matrix without its values
    has_rows = has_keyed_columns = False

    def matrix_with(self, values: Any) -> Any:
        """A matrix of our own, since SciPy sorts the indices of an operand in place."""
        kind, attributes = self.structure
        matrix: Any = object.__new__(kind)
        vars(matrix).update(copy.deepcopy(attributes), data=values)
        return matrix

    def _cell(self, stored: int) -> tuple[int, ...]:
        cell = tuple(int(each[stored]) for each in self.coordinates)
        if self.starts is None:
            return cell
        major = int(np.searchsorted(self.starts, stored, "right")) - 1
        return (*cell, major) if self.by_column else (major, *cell)

    def text(self, position: tuple[int, ...], with_name: bool = False) -> str:
        if self.offsets is not None:
            return str([position[1] - int(self.offsets[position[0]]), position[1]])
        return str(list(self._cell(position[0]))) if self.coordinates else f"data{list(position)}"

    def around(self, position: tuple[int, ...]) -> list[tuple[str, int, list[str]]]:
        return []

    def columns(self) -> list[Hashable]:
        return []

    def has_row(self, other: Labels, row: int) -> bool:
        return True

    def matches(self, other: Labels) -> bool:
        return False

    def summarised(self, other: Labels, marks: Any) -> None:
        return None

    def blank_rows(self) -> None:
        return None

    def find(self, other: Labels, position: tuple[int, ...]) -> tuple[int, ...] | None:
        is_alike = isinstance(other, SparseLabels) and self.size == other.size
        return position if is_alike and self.text(position) == other.text(position) else None


_ROWS, _COLUMNS = object(), object()


def reader_of(kind: type) -> Callable[[Any], Iterator[Part]] | None:
    """What takes a container of this type apart, if it is one."""
    readers = (
        (np.ma.MaskedArray, _masked),
        (loaded("pandas", "DataFrame", "Series"), _pandas),
        (loaded("xarray", "DataArray", "Variable"), _labelled_array),
        (loaded("xarray", "Dataset"), _dataset),
        (loaded("scipy.sparse", "sparray", "spmatrix"), _sparse),
        (loaded("cupyx.scipy.sparse", "sparray", "spmatrix"), _sparse),
    )
    return next((reader for types, reader in readers if issubclass(kind, types)), None)


def indexed_by(indexer: Any) -> Any:
    """The container of a `loc`, `iloc` or `at`; otherwise None."""
    if issubclass(type(indexer), loaded("pandas._libs.indexing", "NDFrameIndexerBase")):
        return indexer.obj
    if issubclass(type(indexer), loaded("xarray.core.dataarray", "_LocIndexer")):
        return indexer.data_array
    is_datasets = issubclass(type(indexer), loaded("xarray.core.dataset", "_LocIndexer"))
    return indexer.dataset if is_datasets else None


def is_wrapper(holder: Any) -> bool:
    """Whether it is a grouping or a window of pandas."""
    return issubclass(type(holder), loaded("pandas.core.base", "SelectionMixin"))


def is_window(holder: Any) -> bool:
    kinds = loaded("pandas.core.window.rolling", "BaseWindow")
    for package in ("computation", "core"):  # xarray has moved it
        kinds += loaded(f"xarray.{package}.rolling", "Rolling")
    return issubclass(type(holder), kinds)


def selected_by(holder: Any, names: Any = None) -> list[Any] | None:
    """These columns of a grouping or a window, or else those that it has been narrowed to."""
    if not is_wrapper(holder):
        return None
    table, names = vars(holder).get("obj"), names or vars(holder).get("_selection")
    if issubclass(type(table), loaded("pandas", "Series")):
        return [table]
    if names is None or not issubclass(type(table), loaded("pandas", "DataFrame")):
        return None
    names = [names] if isinstance(names, Hashable) and names in table else names
    return [table[name] for name in names]  # one at a time, they are views


def aggregated(holder: Any, options: list[Any]) -> list[Any] | None:
    """The names that keywords such as `total=("price", "sum")` take from a grouped table."""
    if not issubclass(type(holder), loaded("pandas.core.groupby", "DataFrameGroupBy")):
        return None
    named = loaded("pandas", "NamedAgg")
    pairs = [(x.column, x.aggfunc) if issubclass(type(x), named) else x for x in options]
    table = vars(holder)["obj"]
    names = [x[0] for x in pairs if type(x) is tuple and len(x) == 2 and isinstance(x[0], Hashable)]
    is_all = names and len(names) == len(options) and all(name in table for name in names)
    return names if is_all else None


def _masked(array: Any) -> Iterator[Part]:
    mask = np.ma.getmask(array)
    has_mask = mask is not np.ma.nomask and not array.dtype.names and mask.size == array.size
    # The mask follows a change of the array's shape only when it is next asked for.
    yield Part(
        np.ndarray.view(array, np.ndarray), None, mask.reshape(array.shape) if has_mask else None
    )


def _pandas(table: Any) -> Iterator[Part]:
    """By block, which unlike taking columns leaves pandas' counts of references alone."""
    manager = table._mgr
    *columns, index = manager.axes
    others = [values for values in blocks_of(table) if not _is_numbers(values)]
    for block in manager.blocks:
        values, mask = block.values, None
        if isinstance(getattr(values, "_mask", None), np.ndarray):  # Float64 and its kin
            values, mask = values._data, values._mask
        if not _is_numbers(values):
            continue
        if columns and isinstance(values, np.ndarray):
            values = values.T if values.ndim == 2 else values[:, None]
            mask = None if mask is None else mask[:, None]

        def axes(places: Any = block.mgr_locs) -> list[Axis]:
            across = [Axis(_COLUMNS, "column", each[places.indexer]) for each in columns]
            return [Axis(_ROWS, "index" if index.name is None else str(index.name), index), *across]

        yield Part(values, AxisLabels(axes, "", None if columns else table.name, others), mask)


def blocks_of(value: Any) -> list[Any]:
    """Of a table or a series; otherwise none."""
    is_table = issubclass(type(value), loaded("pandas", "DataFrame", "Series"))
    manager = vars(value).get("_mgr") if is_table else None  # `--into` may meet one half made
    return [block.values for block in manager.blocks] if manager is not None else []


def picked_row(indexer: Any, picked: Any) -> int | None:
    """The position of the one row of a table that a `loc` or an `iloc` has given."""
    table = indexed_by(indexer)
    is_row = issubclass(type(picked), loaded("pandas", "Series"))
    if not (is_row and issubclass(type(table), loaded("pandas", "DataFrame"))):
        return None
    if not picked.index.equals(table.columns) or table.index.equals(table.columns):
        return None
    found = table.index.get_loc(picked.name) if picked.name in table.index else None
    return int(found) if isinstance(found, int | np.integer) else None


def nonfinite_objects(value: Any) -> Iterator[Any]:
    """The NaN and inf in an array, table or series of objects, such as a row that also has text.

    `np.nan` itself is left out. It marks missing text, while a number becomes a new object.
    """
    for block in blocks_of(value) or [value]:
        if type(block) is np.ndarray and block.dtype == object:
            for item in itertools.islice(block.flat, MAX_OBJECTS):
                if type(item) in _FLOATS and item is not np.nan and not math.isfinite(item):
                    yield item


def blank_rows(blocks: Sequence[Any]) -> Any:
    is_missing = sys.modules["pandas"].isna
    return np.any([np.atleast_2d(is_missing(values)).any(axis=0) for values in blocks], axis=0)


def _is_numbers(values: Any) -> bool:
    return getattr(values.dtype, "kind", "O") in "biufc"


def _labelled_array(array: Any) -> Iterator[Part]:
    part = _variable(getattr(array, "_variable", array), getattr(array, "_indexes", {}), "")
    if not issubclass(type(part.array), loaded("pandas", "Index")):  # or it is a coordinate
        yield part


def _dataset(dataset: Any) -> Iterator[Part]:
    for name, variable in dataset._variables.items():
        if name not in dataset._coord_names:
            yield _variable(variable, dataset._indexes, str(name))


def _variable(variable: Any, indexes: Any, name: str) -> Part:
    data, dimensions = variable._data, variable.dims
    while not is_array(data) and type(data).__module__ == "xarray.core.indexing":
        inner = getattr(data, "array", None)  # what was read from a file is wrapped
        if getattr(inner, "shape", None) != data.shape or hasattr(data, "key"):
            break
        data = inner

    def axes() -> list[Axis]:
        return [Axis(key, str(key), getattr(indexes.get(key), "index", None)) for key in dimensions]

    return Part(data, AxisLabels(axes, name))


def _sparse(matrix: Any) -> Iterator[Part]:
    data: Any = vars(matrix).get("data")
    if not is_array(data) or data.dtype.hasobject:
        yield Part(matrix)  # it keeps Python's lists or a dictionary
        return
    labels, layout = SparseLabels(data.size), matrix.format * isinstance(data, np.ndarray)
    if layout in ("csr", "csc") and matrix.ndim == 2:
        labels = SparseLabels(data.size, (matrix.indices,), matrix.indptr, layout == "csc")
    elif layout == "coo":
        labels = SparseLabels(
            data.size, tuple(getattr(matrix, "coords", None) or (matrix.row, matrix.col))
        )
    elif layout == "dia":
        labels = SparseLabels(data.size, offsets=matrix.offsets)
    yield Part(data, replace(labels, structure=(type(matrix), vars(matrix) | {"data": None})))


def _is_same_axis(a: Axis, b: Axis) -> bool:
    return a.key == b.key and (a.labels is None or b.labels is None or a.labels.equals(b.labels))


def _label_text(axis: Axis, at: int) -> str:
    if axis.labels is None:
        return f"{axis.title}[{at}]"
    label = axis.labels[at]
    if axis.labels.nlevels > 1 and all(axis.labels.names):
        pairs = zip(axis.labels.names, label, strict=True)
        return ", ".join(f"{name}={_value_text(value)}" for name, value in pairs)
    return f"{axis.title}={_value_text(label)}"


def _value_text(label: Any) -> str:
    if type(label).__module__.partition(".")[0] in ("pandas", "datetime", "cftime"):
        return str(label).removesuffix(" 00:00:00")
    return f"{label:.6g}" if isinstance(label, float | np.floating) else literal(label)


def _locate(axis: Axis, other: Axis, at: int) -> int | None:
    """Raises KeyError if `axis` lacks the label that `other` has there."""
    if axis.labels is None or other.labels is None or axis.labels.equals(other.labels):
        return at
    found = axis.labels.get_loc(other.labels[at])
    return int(found) if isinstance(found, int | np.integer) else None
