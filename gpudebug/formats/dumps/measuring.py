"""Statistics of loaded tensors, worked out when they are first asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpudebug.analysis.tensors.statistics import Statistics, host_statistics, is_numeric
from gpudebug.errors import GpudebugError
from gpudebug.progress import Progress
from gpudebug.store.tables.tensors import FLOATS, records
from gpudebug.store.tensors import layouts
from gpudebug.store.tensors.arrays import Blobs, row_array


class Measurer:
    """A callable that takes row labels and returns those rows with their statistics."""

    def __init__(self, listing: pd.DataFrame, blobs: Blobs) -> None:
        self._listing = listing
        self._blobs = blobs
        self._known: dict[int, dict[str, Any]] = {}

    def __call__(self, labels: Sequence[int]) -> pd.DataFrame:
        rows = self._listing.iloc[list(labels)].copy()
        measurable = ((rows["blob"] != "") & (rows["layout"] != layouts.BYTES)).to_numpy()
        wanted = rows.index[measurable]
        new = self._listing.loc[[label for label in wanted.unique() if label not in self._known]]
        for row in Progress(records(new), "Measuring", unit=" tensors"):
            self._known[row["label"]] = self._measure(row)
        for column in [*Statistics._fields, "note"] if len(wanted) else []:
            values = [self._known[label].get(column) for label in wanted]
            kind = np.float64 if column in FLOATS else rows[column].dtype
            rows.loc[measurable, column] = pd.Series(values, dtype=kind).array
        return rows

    def _measure(self, row: dict[Any, Any]) -> dict[str, Any]:
        try:
            array = row_array(self._blobs, row)
        except GpudebugError as error:  # the file changed since it was listed, or is damaged inside
            return {"note": str(error)}
        statistics = host_statistics(array)._asdict() if is_numeric(array.dtype) else {}
        return statistics | {"note": row["note"]}
