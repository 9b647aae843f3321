"""The `gpudebug` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import Protocol

from gpudebug.errors import GpudebugError, UsageError
from gpudebug.version import VERSION

# Each command and what it does. `_command` imports its module.
COMMANDS = {
    "run": "record a Python script or module",
    "report": "print the report of a recording, or of another tool's file",
    "recover": "list and open what killed processes left unfinished",
    "export": "write a recording in another tool's format",
    "replay": "turn recorded calls into a script or notebook",
    "diff": "compare two runs: the lines that grew and the tensors that differ",
    "demo": "trace a small workload, on the GPU if there is one",
    "doctor": "list the libraries and devices found, and what would be traced",
}


class Command(Protocol):
    """The module of one command."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    def run(self, arguments: argparse.Namespace) -> int:
        """Returns the exit status."""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="gpudebug", description="Debug GPU memory and numbers.")
    parser.add_argument("--version", action="version", version=f"gpudebug {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if words[:1] == [name]:
            _command(name).add_arguments(command)
    arguments = parser.parse_args(words)
    try:
        status = _command(arguments.command).run(arguments)
        if arguments.command != "run":  # whose script may have closed its output
            sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except GpudebugError as error:
        print(f"gpudebug: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _command(name: str) -> Command:
    """Imports only the command that is asked for, so that `gpudebug --help` starts quickly."""
    match name:
        case "run":
            from gpudebug.cli import run

            return run
        case "report":
            from gpudebug.cli import report

            return report
        case "recover":
            from gpudebug.cli import recover

            return recover
        case "export":
            from gpudebug.cli import export

            return export
        case "replay":
            from gpudebug.cli import replay

            return replay
        case "diff":
            from gpudebug.cli import diff

            return diff
        case "demo":
            from gpudebug.cli import demo

            return demo
        case "doctor":
            from gpudebug.cli import doctor

            return doctor
    raise KeyError(name)
