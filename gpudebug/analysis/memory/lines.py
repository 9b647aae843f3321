"""Attributes each stack to one of the user's source lines."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpudebug.errors import FormatError
from gpudebug.store.tables.context import LIBRARY_LINES, SOURCES
from gpudebug.store.tables.memory import STACKS
from gpudebug.store.trace import Trace
from gpudebug.units import format_line

NO_LINE = 0  # an allocation with no Python stack
OLDER = 1  # a block from before the recording, of unknown origin


@dataclass(frozen=True)
class Lines:
    """The source lines that allocated, and the line that each stack is attributed to."""

    table: pd.DataFrame  # by line id: filename, lineno, function, source, label
    of_stack: NDArray[np.int32]  # by stack id; its last entry serves stack id -1


def lines(trace: Trace) -> Lines:
    """Each stack belongs to its innermost frame of the user's, or else to its innermost frame."""
    return trace.derived(attribute_lines)


def source_line(trace: Trace, filename: str, lineno: int) -> str:
    """A line of the user's, or a library's line that a stack names; else ""."""
    text = trace.derived(source_texts).get(filename, [])
    if filename and not text:
        return trace.derived(_library_texts).get((filename, lineno), "")
    return text[lineno - 1].strip() if 0 < lineno <= len(text) else ""


def source_texts(trace: Trace) -> dict[str, list[str]]:
    sources = trace.table(SOURCES)
    # Not splitlines(): Python does not count a form feed as the end of a line.
    return {
        name: text.split("\n")
        for name, text in zip(sources["filename"], sources["text"], strict=True)
    }


def _library_texts(trace: Trace) -> dict[tuple[str, int], str]:
    rows = trace.table(LIBRARY_LINES).itertuples(index=False)
    return {(filename, lineno): source for filename, lineno, source in rows}


def stack(trace: Trace, stack_id: int) -> pd.DataFrame:
    """The frames of one stack, outermost first: filename, lineno, function, user, source."""
    stacks = trace.table(STACKS)
    callers = stacks["caller_id"].to_numpy()
    ids = []
    while stack_id >= 0:
        ids.append(stack_id)
        stack_id = int(callers[stack_id])
    frames = stacks.iloc[ids[::-1]].drop(columns="caller_id").reset_index(drop=True)
    return _with_source(trace, frames)


def _with_source(trace: Trace, frames: pd.DataFrame) -> pd.DataFrame:
    places = zip(frames["filename"], frames["lineno"], strict=True)
    return frames.assign(source=[source_line(trace, *place) for place in places])


def attribute_lines(trace: Trace) -> Lines:
    stacks = trace.table(STACKS)
    if (stacks["caller_id"] >= stacks.index).any():
        raise FormatError("The recording is damaged: a stack is its own caller.")
    user_frame: list[int] = []
    for stack_id, (caller, user) in enumerate(
        zip(stacks["caller_id"].tolist(), stacks["user"].tolist(), strict=True)
    ):
        user_frame.append(stack_id if user else user_frame[caller] if caller >= 0 else -1)
    found = np.array(user_frame, np.int64)
    frames = stacks.iloc[np.where(found >= 0, found, np.arange(len(found)))]
    line_ids = frames.groupby(["filename", "lineno"], sort=False).ngroup().to_numpy()
    distinct = frames.drop_duplicates(["filename", "lineno"])[["filename", "lineno", "function"]]
    special = pd.DataFrame({"filename": ["", ""], "lineno": [0, 0], "function": ["", ""]})
    table = _with_source(trace, pd.concat([special, distinct], ignore_index=True))
    labels = list(map(format_line, table["filename"], table["lineno"]))
    labels[OLDER] = "(before the recording)"
    of_stack = np.append(line_ids + len(special), NO_LINE).astype(np.int32)
    return Lines(table.assign(label=labels), of_stack)
