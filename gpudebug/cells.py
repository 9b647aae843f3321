"""Which of IPython's cells a file name stands for."""

import functools
import linecache
import sys
from collections.abc import Mapping
from typing import Any

_MOST_TRAILING_NEWLINES = 8


def cell_name(filename: str) -> str | None:
    """As in "In[3]". It is None for a file that is no cell."""
    count = _counts().get(filename)
    return None if count is None else f"In[{count}]"


def cell_names() -> dict[str, str]:
    """The name of every cell, by its file name."""
    return {filename: f"In[{count}]" for filename, count in list(_counts().items())}


def _counts() -> Mapping[str, int]:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return {}
    counts: Mapping[str, int] | None = getattr(shell.compile, "_filename_map", None)
    return _counts_from_history(shell) if counts is None else counts


def _counts_from_history(shell: Any) -> dict[str, int]:
    """IPython 7, which Colab has, keeps no such table. A file name is a hash of the cell's text."""
    history, counts = shell.history_manager, {}
    for count, texts in enumerate(
        zip(history.input_hist_raw, history.input_hist_parsed, strict=False)
    ):
        for newlines in range(_MOST_TRAILING_NEWLINES + 1):  # the history leaves them out
            filename = _filename(shell.compile, *texts, newlines, count)
            if filename in linecache.cache:
                is_repeat, counts[filename] = filename in counts, count
                if not is_repeat:  # a repeated text may have had another ending
                    break
    return counts


@functools.cache
def _filename(compiler: Any, typed: str, transformed: str, newlines: int, count: int) -> str:
    ending = "\n" * newlines
    return str(compiler.get_code_name(typed + ending, transformed + ending, count))
