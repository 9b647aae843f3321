"""`gpudebug replay`."""

import argparse
from pathlib import Path

from gpudebug import api
from gpudebug.errors import UsageError
from gpudebug.replay import flags
from gpudebug.replay.destination import SUFFIXES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recording",
        nargs="?",
        metavar="RECORDING",
        help="default: what a killed process left unfinished",
    )
    flags.add_flags(parser)
    parser.epilog = "The exit status is 1 if the replay was run and did not reproduce the original."


def run(arguments: argparse.Namespace) -> int:
    if arguments.recording is None and Path(arguments.path).suffix.lower() not in SUFFIXES:
        raise UsageError("Also name the file to write: gpudebug replay RECORDING replay.ipynb")
    recording = api.recover() if arguments.recording is None else api.load(arguments.recording)
    written = recording.export_replay(arguments.path, **flags.given_flags(arguments))
    print(written)
    return int(written.verdict is not None and not written.verdict.reproduced)
