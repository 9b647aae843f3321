"""Lists `statistic.csv` of MindSpore and msprobe, and CANN's CSV per operator."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpudebug.formats.dumps import names
from gpudebug.formats.dumps.found import Found, FoundTensor
from gpudebug.store.tables.tensors import COUNTS, MEASURES, shape_text

_HEADER_WITHIN_LINES = 30
# A heading, lower case and letters and digits only -> the column that it gives.
_HEADINGS = {
    "optype": "op", "opname": "name", "taskid": "task", "streamid": "stream",
    "timestamp": "stamp_us", "io": "io", "inputoutput": "io", "slot": "slot", "index": "slot",
    "datasize": "nbytes", "datatype": "dtype", "format": "layout", "shape": "shape",
    "maxvalue": "max", "minvalue": "min", "avgvalue": "mean", "l2normvalue": "l2_norm",
    "nancount": "nan_count", "positiveinfcount": "posinf_count",
    "negativeinfcount": "neginf_count", "zerocount": "zero_count",
}  # fmt: skip
_REQUIRED = ["io", "slot", "dtype", "shape"]
_DTYPES = {"float": "float32", "double": "float64", "bf16": "bfloat16"}
_MISSING = {"", "null", "none", "n/a", "na", "-"}
_BOOLEANS = {"true": 1.0, "false": 0.0}
# A count with its thousands marked.
_GROUPED = re.compile(r"[1-9]\d{0,2}(([,\s']\d{3})+|(\.\d{3}){2,})")
_ROUNDED = re.compile(r"\d[.,]\d{1,11}[eE]\+15")
_ROUNDED_STAMPS = (
    "A spreadsheet has rounded the time stamps in {}, so its rows are in the file's order, untimed."
)
_SHAPE = re.compile(r"[(\[]?[\d\s,;x×]*[)\]]?")


def has_header(head: bytes) -> bool:
    return _find_header(io.StringIO(head[:16384].decode("utf-8-sig", "replace"), "")) is not None


def list_statistics(path: Path, name: str, found: Found) -> None:
    own = names.parse_operator(name[:-4])  # CANN names the operator in the file's name only
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header = _find_header(file)
        if header is None:
            raise ValueError("it has no header with IO, Slot, Data Type and Shape")
        header_line, delimiter, columns = header
        if not (own or "op" in columns or "name" in columns):
            raise ValueError("it has neither an Op Type nor an Op Name column")
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in rows:
                if not "".join(cells).strip() or _columns(cells) == columns:
                    continue
                try:
                    fields = _fields(columns, cells)
                    if _ROUNDED.fullmatch(fields.get("stamp_us", "")):
                        del fields["stamp_us"]
                        found.remarks.append(_ROUNDED_STAMPS.format(name))
                    found.tensors.append(_tensor(path, fields, own, delimiter))
                except ValueError as error:
                    found.problems.append((path, f"line {header_line + rows.line_num}: {error}"))
        except csv.Error as error:
            found.problems.append((path, f"from line {header_line + rows.line_num}: {error}"))


def _find_header(lines: Iterable[str]) -> tuple[int, str, list[str]] | None:
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN_LINES), 1):
        for delimiter in ",;\t|":
            columns = _columns(line.split(delimiter))
            if all(column in columns for column in _REQUIRED):
                return number, delimiter, columns
    return None


def _columns(cells: list[str]) -> list[str]:
    """Headings that we do not use become "?"; blank ones at the end are dropped."""
    words = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in cells]
    while words and not words[-1]:
        words.pop()
    return [_HEADINGS.get(word, "?") for word in words]


def _fields(columns: list[str], cells: list[str]) -> dict[str, str]:
    if "".join(cells[len(columns) :]).strip() or len(cells) < len(columns):
        raise ValueError(f"it has {len(cells)} values for {len(columns)} columns")
    return {column: cell.strip() for column, cell in zip(columns, cells, strict=False)}


def _tensor(
    path: Path, fields: dict[str, str], own: names.Operator | None, delimiter: str
) -> FoundTensor:
    def number(column: str) -> float:
        return _number(fields.get(column, ""), column, delimiter)

    def count(column: str) -> int | None:
        if _GROUPED.fullmatch(fields.get(column, "")):
            fields[column] = re.sub(r"\D", "", fields[column])
        value = number(column)
        if not (math.isnan(value) or (0 <= value < 9e15 and value.is_integer())):
            raise ValueError(f"{column} is {fields[column]!r}, not a whole number")
        return None if math.isnan(value) else int(value)

    direction = fields["io"].lower()
    if direction not in ("input", "output"):
        raise ValueError(f"IO is {fields['io']!r}, not input or output")
    if not _SHAPE.fullmatch(fields["shape"]):
        raise ValueError(f"{fields['shape']!r} is not a shape")
    name = fields.get("name", "")
    ids = [count(column) or 0 for column in ("task", "stream", "stamp_us")]
    operator = own or names.Operator(fields.get("op") or name, name, *ids)
    dtype = fields["dtype"].lower().removeprefix("dt_")
    columns: dict[str, Any] = {
        "dtype": _DTYPES.get(dtype, dtype),
        "shape": shape_text(map(int, re.findall(r"\d+", fields["shape"]))),
        "nbytes": count("nbytes") or 0,
        "layout": fields.get("layout", ""),
        **{column: number(column) for column in MEASURES},
        **{column: count(column) for column in COUNTS},
    }
    _infer_counts(columns, fields)
    return FoundTensor(path, operator, direction, count("slot") or 0, columns)


def _number(text: str, column: str, delimiter: str) -> float:
    word = text.lower()
    if word in _MISSING:
        return math.nan
    if word in _BOOLEANS:
        return _BOOLEANS[word]
    if delimiter != "," and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", word):
        raise ValueError(f"{column} is {text!r}, whose comma may mark thousands or decimals")
    try:
        return float(word if delimiter == "," else word.replace(",", "."))
    except ValueError:
        raise ValueError(f"{column} is {text!r}, not a number") from None


def _infer_counts(columns: dict[str, Any], fields: dict[str, str]) -> None:
    """Newer writers leave the counts out, and let NaN and inf show in the other statistics."""
    # A mean of NaN may come from +inf and -inf alone, and an infinite norm from its own overflow.
    infinite = math.isinf(columns["max"]) or math.isinf(columns["min"])
    telling = [column for column in MEASURES if not (infinite and column == "mean")]
    shown = {
        "nan_count": any("nan" in fields.get(column, "").lower() for column in telling),
        "posinf_count": columns["max"] == math.inf,
        "neginf_count": columns["min"] == -math.inf,
    }
    for column, present in shown.items():
        if present and columns[column] is None:
            columns[column] = 1
            columns["note"] = "a count of 1 means at least one: the file has no counts"
