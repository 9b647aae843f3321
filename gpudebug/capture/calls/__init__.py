"""The API tracer: taps in the user's code, and the log that they write."""

from gpudebug.capture.calls.functions import rewrite

__all__ = ["rewrite"]
