"""Reads the lines of libraries that a recording's stacks name, so that they are saved with it."""

import functools
import stat
from importlib.util import decode_source
from pathlib import Path

import pandas as pd
import pyarrow as pa

from gpudebug.store.tables.context import LIBRARY_LINES, MAX_SOURCE_CHARACTERS

MAX_LINE_CHARACTERS = 200


def read(stacks: pd.DataFrame, started_ns: int) -> pa.Table:
    """A file that has changed since the recording began, as by an upgrade, is left out."""
    places = stacks.loc[~stacks["user"].astype(bool), ["filename", "lineno"]].drop_duplicates()
    rows = []
    for filename, linenos in places.groupby("filename")["lineno"]:
        try:
            texts = _texts(Path(str(filename)), tuple(linenos.tolist()), started_ns)
        except (OSError, SyntaxError, ValueError):
            continue
        rows += [{"filename": filename, "lineno": n, "source": text} for n, text in texts]
    return LIBRARY_LINES.build(rows)


@functools.lru_cache(maxsize=1024)  # a live view asks several times a second
def _texts(path: Path, linenos: tuple[int, ...], started_ns: int) -> list[tuple[int, str]]:
    if not (path.is_absolute() and path.suffix == ".py"):
        return []
    status = path.stat()
    is_same = stat.S_ISREG(status.st_mode) and status.st_ctime_ns < started_ns
    if not is_same or status.st_size > MAX_SOURCE_CHARACTERS:
        return []
    lines = decode_source(path.read_bytes()).split("\n")
    return [(n, lines[n - 1].strip()[:MAX_LINE_CHARACTERS]) for n in linenos if 0 < n <= len(lines)]
