"""Reading a file that may be large or gzipped, within limits and with a progress bar."""

import gzip
import zlib
from collections.abc import Generator
from pathlib import Path

from gpudebug.errors import FormatError
from gpudebug.progress import Progress
from gpudebug.units import format_bytes

GZIP_MAGIC = b"\x1f\x8b"
PIECE_BYTES = 1 << 22
# Real logs and snapshots compress 5 to 60 times. Small files may have any ratio.
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 1 << 27


class CutShortError(FormatError):
    """A gzipped file ends early; everything before the cut has been handed over."""


def check_size(path: Path, max_bytes: int, advice: str, nbytes: int | None = None) -> None:
    """Refuses a file that is past a limit. `nbytes` is its size, if not the one on disk."""
    nbytes = path.stat().st_size if nbytes is None else nbytes
    if nbytes > max_bytes:
        raise FormatError(
            f"{path} holds more than {format_bytes(max_bytes)}, which is the limit. {advice}"
        )


def unzipped_head(head: bytes) -> bytes:
    if not head.startswith(GZIP_MAGIC):
        return head
    try:
        return zlib.decompressobj(wbits=31).decompress(head, PIECE_BYTES)
    except zlib.error:
        return b""


def pieces(path: Path, max_bytes: int) -> Generator[bytes, None, None]:
    """The file's content, unzipped if it is gzipped."""
    size, total = path.stat().st_size, 0
    with path.open("rb") as raw, Progress(desc=f"Reading {path.name}", total=size, unit="B") as bar:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
        while True:
            check_size(path, max_bytes, "Record a shorter run.", max(size, total))
            try:
                piece = file.read1(PIECE_BYTES)
            except EOFError:
                raise CutShortError(f"{path} is cut short: its gzip data does not end.") from None
            except (gzip.BadGzipFile, zlib.error) as error:
                raise FormatError(f"{path} is a damaged gzip file: {error}.") from None
            if not piece:
                return
            total += len(piece)
            if total > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * raw.tell()):
                raise FormatError(
                    f"{path} unzips to more than {MAX_EXPANSION} times its size, which is the "
                    "limit. If it is what you expect, unzip it first."
                )
            bar.update(raw.tell() - bar.n)
            yield piece
