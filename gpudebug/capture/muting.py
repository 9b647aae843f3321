"""`with muted():` keeps this thread's allocations, and their later frees, out of all recordings."""

from gpudebug.capture._recorder import muted

__all__ = ["muted"]
