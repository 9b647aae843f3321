"""Finds the user's lines in the running stack."""

from collections.abc import Iterator
from types import FrameType

from gpudebug.store.filenames import is_user_file


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def user_frame(frame: FrameType | None) -> FrameType | None:
    return next(user_frames(frame), None)
