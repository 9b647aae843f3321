from types import CodeType

FILE_BYTES: int

def start(descriptor: int, origin_ns: int, boundary: CodeType | None, /) -> int:
    """Keeps the calling thread's stack in this empty file, and returns what `stop` takes.

    The stack is sampled up to 50 times a second, and copied at a fatal signal and at C's `exit`.
    It leaves out `boundary` and what called it. The descriptor may be closed at once.
    """

def stop(watch: int, /) -> None: ...
def this_thread() -> tuple[int, int]:
    """What a `Meter` needs to look at the calling thread from another."""

class Meter:
    """Keeps samples of one device's memory in a file, each with the line that `thread` was running.

    When the file is full, the samples are thinned. store/process_samples.py reads it.
    """

    def __init__(
        self,
        descriptor: int,
        file_bytes: int,
        origin_ns: int,
        thread: tuple[int, int],
        boundary: CodeType | None,
        user_prefixes: bytes,
        library_prefixes: bytes,
        /,
    ) -> None:
        """The descriptor may be closed at once. Prefixes of file names each end in a zero byte."""

    def follow_host(self, status: int, counts_malloc: bool, /) -> None:
        """Starts sampling the process. It takes over `status`, which is /proc/self/status."""

    def sample_host(self) -> None:
        """Adds a sample that is exact, because the caller's thread is not allocating."""

    def set_importing(self, is_importing: bool, /) -> None: ...
    def add(self, nbytes: int, span_ns: int, is_running: bool, /) -> None:
        """Adds a GPU's figure, which was read within the last `span_ns`."""

    def user_files(self) -> list[bytes]: ...
    def close(self) -> None: ...
