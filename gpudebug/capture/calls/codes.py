"""The numbers that Python and the taps agree on. They mirror _taps_src/tracer.h."""

from enum import IntEnum


class Kind(IntEnum):
    """What a value's type means for operations on it."""

    PLAIN = 0  # Python's own, or a constant such as a dtype
    USER = 1  # its methods have taps of their own
    FOREIGN = 2  # its methods may write to arrays unseen
    SCALAR = 3
    LIBRARY = 4
    INSTALLED = 5  # of an installed library that is not traced in full; see installed.py


class Action(IntEnum):
    """What to do about a call of some callable."""

    QUIET = 0  # nothing: it has taps of its own, or cannot write to an array
    FOREIGN = 1
    TRACED = 2
    IF_GIVEN_ARRAYS = 3  # `float`, `abs`, `copy.copy`
    IF_ADMITTED = 4  # an installed library's
    ONLY_CHECKED = 5  # `--into` gave it taps, so it is not logged, but what it gives is checked


class Admission(IntEnum):
    """What to do about one call that involves an installed library."""

    NOT = 0  # it runs as untraced code
    GUARDED = 1  # it is logged, and what it does is watched
    PLAINLY = 2  # it is NumPy's, say, and is logged in any case


class Scope(IntEnum):
    """Which callables a cached `Action` holds for."""

    NONE = 0
    OBJECT = 1
    SHARED = 2  # those with the same code or type, and the same type of receiver
    METHOD = 3  # the same function and type of receiver: decorated methods share their code


class SiteForm(IntEnum):
    """The kind of operation at a place in the code that has a tap."""

    CALL = 0
    OPERATOR = 1
    IN_PLACE = 2
    ACCESS = 3
    NAME = 4
