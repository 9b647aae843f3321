"""`gpudebug report`."""

import argparse
import sys
from functools import partial
from pathlib import Path

from gpudebug import api
from gpudebug.cli import fail_on
from gpudebug.views import reader
from gpudebug.views.text import report_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", metavar="PATH", help="default: what a killed process left unfinished"
    )
    parser.add_argument("--html", type=Path, metavar="OUT", help="also write an interactive page")
    fail_on.add_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    recording = api.recover() if arguments.path is None else api.load(arguments.path)
    print(report_text(recording._trace, reader.at_shell(recording._trace.path)))
    if arguments.html:
        recording.export(arguments.html, "html")
        print(f"Wrote {arguments.html}.")
    sys.stdout.flush()
    return fail_on.exit_status(recording._trace, arguments.fail_on, partial(print, file=sys.stderr))
