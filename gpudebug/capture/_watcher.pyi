from types import CodeType

FILE_BYTES: int

def start(descriptor: int, origin_ns: int, boundary: CodeType | None, /) -> int:
    """Keeps the calling thread's stack in this empty file, and returns what `stop` takes.

    The stack is sampled up to 50 times a second, and copied at a fatal signal and at C's `exit`.
    It leaves out `boundary` and what called it. The descriptor may be closed at once.
    """

def stop(watch: int, /) -> None: ...
