"""The allocation hooks and the search of the heap have no lock but the GIL."""

import sys

from gpudebug.errors import UsageError


def require_gil(task: str) -> None:
    """A free-threaded Python turns the GIL on for our C modules, unless it was told not to."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise UsageError(
            f"gpudebug cannot {task} while the GIL is off, because threads could crash the "
            "process. Start Python without PYTHON_GIL=0 or -X gil=0."
        )
