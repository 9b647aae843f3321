"""`with muted():` keeps this thread's allocations, and their later frees, out of all recordings.

It also keeps the thread's changes to the warning filters away from the user's code.
"""

from gpudebug.capture import own_warnings
from gpudebug.capture._recorder import muted

__all__ = ["muted"]

own_warnings.install()
