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
    if not arguments.recording and Path(arguments.path).suffix.lower() not in SUFFIXES:
        raise UsageError("Also name the file to write: gpudebug replay RECORDING replay.ipynb")
    recording = api.load(arguments.recording) if arguments.recording else api.recover()
    written = recording.export_replay(arguments.path, **flags.given_flags(arguments))
    print(written)
    return int(written.verdict is not None and not written.verdict.reproduced)
