"""Parses a magic's line."""

import argparse
import keyword
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from IPython.core.error import UsageError

from gpudebug.errors import GpudebugError


def parse(parser: argparse.ArgumentParser, line: str) -> argparse.Namespace:
    """A bad option raises IPython's UsageError, which names it and prints no traceback."""

    def refuse(message: str) -> NoReturn:
        raise UsageError(f"{parser.prog}: {message}. Type {parser.prog}? for its options.")

    def stop(status: int = 0, message: str | None = None) -> NoReturn:
        raise UsageError(message or f"{parser.prog} showed its help, and ran nothing.")

    parser.error, parser.exit = refuse, stop  # type: ignore[method-assign]
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        refuse(f"{str(error).lower()} in {line.strip()!r}")
    return parser.parse_args(words)


def check_variable_name(name: str) -> None:
    """For the value of `-o`."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"-o {name!r} is not a variable name.")


def help_text(parser: argparse.ArgumentParser) -> str:
    """The help as a docstring, without the colours that Python 3.14 adds inside a kernel."""
    vars(parser)["color"] = False
    return parser.format_help()


@contextmanager
def usage_errors() -> Iterator[None]:
    """Shows the toolkit's errors as one line, since their traceback tells the user nothing."""
    try:
        yield
    except GpudebugError as error:
        raise UsageError(str(error)) from None
