"""Sorts and searches a DataFrame, and turns one page of it into text."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpudebug.units import format_float

MAX_CELL_CHARACTERS = 2000
MAX_FORMATTED = 50_000  # different numbers in a column, for a search of their text


@dataclass(frozen=True)
class Column:
    """How to show a column. Rows sort by its values, and a search sees its text too."""

    name: str
    title: str | None = None
    format: Callable[[Any], str] | None = None  # it gets NaN, but not None or NA
    # Any of "code", "muted", "wrap", "wide" (takes the spare width), "narrow" (takes a lesser part
    # of it) and "minor" (left out of a narrow table).
    style: str = ""

    def text(self, value: Any) -> str:
        if value is None or value is pd.NA:
            return ""
        if self.format:
            return self.format(value)
        return (
            format_float(value, 6) if isinstance(value, float) else str(value)[:MAX_CELL_CHARACTERS]
        )


class Pager:
    """Keeps the search, the order and the page number of one table.

    `tone` names a column holding "error", "warning", "muted" or "", which tints its row.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        columns: Sequence[Column | str] | None = None,
        page_size: int = 10,
        tone: str | None = None,
    ) -> None:
        self.page_size, self.tone = page_size, tone
        self.search, self.descending, self.number = "", False, 0
        self.sort: str | None = None
        self._was_turned_to = False
        self.set_frame(frame, frame.columns.tolist() if columns is None else columns)

    def set_frame(self, frame: pd.DataFrame, columns: Sequence[Column | str] | None = None) -> None:
        self.frame = frame
        if columns is not None:
            self.columns = [c if isinstance(c, Column) else Column(c) for c in columns]
        self._order: NDArray[np.intp] | None = None

    def query(self, search: str, sort: str | None, descending: bool, number: int) -> None:
        if (search, sort, descending) != (self.search, self.sort, self.descending):
            self.search, self.sort, self.descending, self._order = search, sort, descending, None
        self.number, self._was_turned_to = number, False

    def turn_to(self, label: Hashable) -> None:
        """Goes to the page of this row, dropping a search that hides it."""
        position = self.position(label)
        if position < 0:
            return
        if position not in self.order:
            self.query("", self.sort, self.descending, 0)
        self.number = int(np.argmax(self.order == position)) // self.page_size
        self._was_turned_to = True

    def position(self, label: Hashable) -> int:
        found = self.frame.index.get_indexer_for(pd.Index([label]))
        return -1 if label is None else int(found[0])

    @property
    def order(self) -> NDArray[np.intp]:
        """The positions of the matching rows, as sorted."""
        if self._order is None:
            order = np.arange(len(self.frame))
            words = self.search.split()
            if len(words) > 1 and (whole := self._matches(" ".join(words), order)).any():
                order, words = order[whole], []  # in "line 3", the 3 is not just any 3
            for word in words:
                order = order[self._matches(word, order)]
            if self.sort is not None and self.sort in self.frame:
                order = order[_ranking(self.frame[self.sort].iloc[order], self.descending)]
            self._order = order
        return self._order

    def page(self, selected: Hashable = None) -> dict[str, Any]:
        """What table.js draws. Every value is text, so that 64-bit numbers arrive whole."""
        last = max(len(self.order) - 1, 0) // self.page_size
        self.number = min(max(self.number, 0), last)
        first = self.number * self.page_size
        if self._was_turned_to:  # a last page is filled up, so that a row is seen among others
            first = max(min(first, len(self.order) - self.page_size), 0)
        positions = self.order[first:][: self.page_size]
        rows = self.frame.iloc[positions]
        cells = [[c.text(value) for value in _values(rows[c.name])] for c in self.columns]
        return {
            "columns": [self._heading(column) for column in self.columns],
            "rows": [list(row) for row in zip(*cells, strict=True)],
            "positions": positions.tolist(),
            "tones": rows[self.tone].tolist() if self.tone else [],
            "selected": self.position(selected),
            "first": first,
            "matching": len(self.order),
            "total": len(self.frame),
            "page_size": self.page_size,
            "query": {
                "search": self.search,
                "sort": self.sort,
                "descending": self.descending,
                "number": self.number,
            },
        }

    def _heading(self, column: Column) -> dict[str, str]:
        numeric = self.frame[column.name].dtype.kind in "iuf"
        title = column.name if column.title is None else column.title
        style = f"{column.style} number" if numeric else column.style
        return {"name": column.name, "title": title, "style": style}

    def _matches(self, word: str, positions: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Which rows show text that contains the word, or have an integer that equals it."""
        found = np.zeros(len(positions), bool)
        for column in self.columns:
            values = self.frame[column.name].iloc[positions]
            if values.dtype.kind in "iu":
                found |= _equals(values, word)
            if values.dtype.kind == "O":
                found |= _contains(values, word)
            elif column.format or values.dtype.kind == "f":
                found |= _contains(values, word, column.text)
        return found


def _values(column: "pd.Series[Any]") -> list[Any]:
    if column.dtype.kind == "O" and column.dtype != object:  # missing text reads as NaN
        return column.astype(object).where(column.notna(), None).tolist()
    return column.tolist()


def _equals(integers: "pd.Series[Any]", word: str) -> NDArray[np.bool_]:
    try:
        return (integers == int(word, 0)).to_numpy(bool, na_value=False)
    except (ValueError, OverflowError):
        return np.zeros(len(integers), bool)


def _contains(values: "pd.Series[Any]", word: str, text: Any = None) -> NDArray[np.bool_]:
    codes, distinct = pd.factorize(values)
    if text and len(distinct) > MAX_FORMATTED:
        return np.zeros(len(values), bool)
    shown = list(map(text, distinct.tolist())) if text else distinct.astype(str)
    texts = pa.array(np.asarray(shown, object), pa.string())
    hits = pc.match_substring(texts, word, ignore_case=True).to_numpy(zero_copy_only=False)
    found: NDArray[np.bool_] = np.append(hits, False)[codes]
    return found


def _ranking(values: "pd.Series[Any]", descending: bool) -> NDArray[np.intp]:
    values = values.reset_index(drop=True)
    if values.dtype == object and pd.api.types.infer_dtype(values).startswith("mixed"):
        values = values.astype(str)
    return values.sort_values(ascending=not descending, kind="stable").index.to_numpy(np.intp)
