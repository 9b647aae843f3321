"""Keeps Ctrl-C out of code that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def held_back() -> Iterator[None]:
    """An interrupt takes effect when the block ends. A second one does at once, should it hang."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    count = 0

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal count
        count += 1
        if count > 1:
            usual(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if count == 1:
            usual(signal.SIGINT, None)
