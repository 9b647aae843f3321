"""The lines of our cell magics at the top of a cell, and what they ask for."""

import argparse
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpudebug.capture.options import add_flags, given_flags
from gpudebug.magics.arguments import check_variable_name, parse

# Magic -> what it does, and the options that it implies.
CELL_MAGICS: dict[str, tuple[str, dict[str, Any]]] = {
    "trace_alloc": ("Record the cell's allocations, vitals and log records.", {}),
    "trace_api": ("Record the cell's allocations and calls, for replay.", {"api": True}),
    "trace_tensors": ("Record the cell's calls and their tensors.", {"tensors": True}),
    "trace_training": ("Watch the cell's PyTorch training, step by step.", {"training": True}),
    "check_gpu": ("Find the bugs that a GPU hides, such as a bad index.", {"check": True}),
    "gpudebug": (
        "Record everything, with limits that are safe for a first try.",
        {"tensors": True, "max_calls": 200_000, "max_saved_bytes": "1GiB"},
    ),
    "vitals": ("Show live vitals while the cell runs.", {}),
}
_MAGIC_LINE = re.compile(rf"\s*%%({'|'.join(CELL_MAGICS)})(?:\s+(.*?))?\s*", re.DOTALL)


@dataclass
class Request:
    """What stacked magics ask for together. They make one recording."""

    magics: set[str] = field(default_factory=set)
    options: dict[str, Any] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    save_paths: list[Path] = field(default_factory=list)
    quiet: bool = False


def header_length(lines: list[str]) -> int:
    """How many leading lines are our magics, with the blank lines between and after them."""
    if not lines or not _MAGIC_LINE.fullmatch(lines[0]):
        return 0
    body = (i for i, line in enumerate(lines) if line.strip() and not _MAGIC_LINE.fullmatch(line))
    return next(body, len(lines))


def read_request(lines: list[str]) -> Request:
    request = Request()
    given: dict[str, Any] = {}
    for match in filter(None, map(_MAGIC_LINE.fullmatch, lines[: header_length(lines)])):
        arguments = parse(parser_for(match[1]), match[2] or "")
        request.magics.add(match[1])
        request.options |= CELL_MAGICS[match[1]][1]
        given |= given_flags(arguments)
        request.quiet |= arguments.quiet
        if arguments.output is not None:
            check_variable_name(arguments.output)
            request.names.append(arguments.output)
        if arguments.save:
            request.save_paths.append(Path(arguments.save).expanduser().absolute())
    request.options |= given
    return request


@functools.cache
def parser_for(magic: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"%%{magic}", description=CELL_MAGICS[magic][0], add_help=False, allow_abbrev=False
    )
    parser.add_argument("-o", "--output", metavar="NAME", help="bind the recording to NAME")
    parser.add_argument("--save", metavar="PATH", help="save the recording when the cell ends")
    parser.add_argument("-q", "--quiet", action="store_true", help="show nothing")
    add_flags(parser, only={"dask"} if magic == "vitals" else None)
    return parser
