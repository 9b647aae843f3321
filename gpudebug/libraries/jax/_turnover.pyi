from collections.abc import Callable

def watch(array_type: type, take_sample: Callable[[], float], /) -> None:
    """Has the main thread call `take_sample` soon after such an object is made or dropped.

    It returns the seconds for which it wants no further call. A process can watch only one type.
    """

def unwatch() -> None: ...
