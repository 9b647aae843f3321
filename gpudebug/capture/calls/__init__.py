"""Traces the calls that the user's code makes to NumPy, SciPy and CuPy, into a call log.

A *tap* is a hook that is inserted into the user's code: a call of a small C function, placed around
an operation so that its arguments and its result can be logged. `rewrite` inserts taps into a
syntax tree, `_taps.c` implements them, and `Tracer` does what they cannot do in C.

*Untraced code* is code that has no taps, such as another library's. A *snapshot* is a saved copy of
a value that a replay could not compute, because untraced code made it or wrote to it.

The taps are builtins with names such as `@gpudebug.end`, which stay after a recording and then do
nothing. They hold no array, even weakly: a hook on the type's destructor sees deaths. They do hold
the dtypes and classes that they have seen, which `sys.getrefcount` shows; `make test-suites` looks
for any other difference from untraced code.

`len`, `.shape` and `.dtype` are not calls, so a replay has their values as numbers. Nor are chained
comparisons and builtins that are given a generator, so their arrays are snapshots. Of nested
recordings, only the outermost traces calls.
"""

from gpudebug.capture.calls.functions import rewrite

__all__ = ["rewrite"]
