"""From a row per buffer to the few rows that a person reads."""

from typing import Any

import pandas as pd

from gpudebug.units import format_bytes, format_count, format_line

STALE_KINDS = {
    "history": "notebook history",
    "traceback": "an earlier error's traceback",
    "cycle": "reference cycles that wait for the collector",
    "cache": "cached FFT plans",
}
_SUBSCRIPT = r"(?<!^Out)\[[^\[\]]*\]|(?<=<lru_cache) of \([^<>]*\)"
_SAME = ["device", "allocator", "memory", "kind", "releasable", "filename", "lineno", "call", "run"]


def grouped(buffers: pd.DataFrame) -> pd.DataFrame:
    """Buffers that differ only in an index or a key become one row, like `batches[*]`."""
    pattern = buffers["path"].str.replace(
        _SUBSCRIPT, lambda match: "[*]" if match[0][0] == "[" else "", regex=True
    )
    rows = buffers.assign(pattern=pattern, run=buffers.get("run", 0))
    rows = rows.groupby([*_SAME, "pattern"], sort=False, as_index=False).agg(
        path=("path", "first"),
        paths=("path", "nunique"),
        also_held_by=("also_held_by", "first"),
        buffers=("nbytes", "size"),
        nbytes=("nbytes", "sum"),
        view_bytes=("view_bytes", "sum"),
    )
    rows["path"] = rows["path"].where(rows["paths"] == 1, rows["pattern"])
    rows = rows.drop(columns=["pattern", "paths"])
    return rows.sort_values("nbytes", ascending=False, kind="stable", ignore_index=True)


def place(filename: str, lineno: int, cell: str = "") -> str:
    """`line 5` within the cell that a report is about, else `In[3] line 2`."""
    return f"line {lineno}" if filename and filename == cell else format_line(filename, lineno)


def printable(rows: pd.DataFrame, cell: str = "", limit: int = 8) -> pd.DataFrame:
    """Size, Made at and Held by, for the largest of `grouped` rows and then for the rest."""
    shown = [
        {
            "Size": format_bytes(row.nbytes),
            "Device": row.device
            + (f" ({row.memory})" if row.memory in ("managed", "pinned") else ""),
            "Made at": _made_at(row, cell),
            "Held by": held_by(row),
        }
        for row in records(rows.head(limit))
    ]
    if len(rest := rows.iloc[limit:]):
        more = f"({format_count(int(rest['buffers'].sum()), 'smaller buffer')})"
        shown.append({"Size": format_bytes(rest["nbytes"].sum()), "Held by": more})
    table = pd.DataFrame(shown, columns=["Size", "Device", "Made at", "Held by"]).fillna("")
    unneeded = ["Made at"] * (table["Made at"] == "").all()
    unneeded += ["Device"] * (len(rows[["device", "memory"]].drop_duplicates()) < 2)
    return table.drop(columns=unneeded)


def held_by(row: Any) -> str:
    names = ", ".join(filter(None, [row.path, row.also_held_by]))
    if row.kind == "view":
        shown = format_bytes(row.view_bytes)
        if row.buffers == 1:
            return f"{names} (a {shown} view; copy it)"
        return f"{names} ({row.buffers:,} views that show {shown}; copy them)"
    notes = [format_count(row.buffers, "buffer")] * (row.buffers > 1)
    notes += ["unreachable; waits for the collector"] * (row.kind == "cycle")
    return f"{names} ({'; '.join(notes)})" if notes else names


def listed(names: list[str], limit: int = 3) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def in_words(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def records(rows: pd.DataFrame) -> list[Any]:
    return list(rows.itertuples(index=False))


def _made_at(row: Any, cell: str) -> str:
    if not row.filename:
        return ""
    return ", ".join(filter(None, [place(row.filename, row.lineno, cell), row.call]))
