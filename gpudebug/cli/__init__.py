"""The `gpudebug` command."""

import argparse
import sys
from collections.abc import Sequence

from gpudebug.errors import GpudebugError, UsageError
from gpudebug.plugins import resolve
from gpudebug.version import VERSION

# Command -> what it does. Its module has `add_arguments(parser)` and `run(arguments) -> status`.
COMMANDS = {
    "run": "record a Python script",
    "report": "print the report of a recording, or of another tool's file",
    "export": "write a recording in another tool's format",
    "replay": "turn recorded API calls into a script or notebook",
    "diff": "compare two runs: the lines that grew and the tensors that differ",
    "demo": "trace a small workload, on the GPU if there is one",
    "doctor": "list the libraries and devices found, and what would be traced",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="gpudebug", description="Debug GPU memory and numbers.")
    parser.add_argument("--version", action="version", version=f"gpudebug {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if words[:1] == [name]:
            resolve(f"cli.{name}").add_arguments(command)
    arguments = parser.parse_args(words)
    try:
        status: int = resolve(f"cli.{arguments.command}").run(arguments)
    except GpudebugError as error:
        print(f"gpudebug: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return status
