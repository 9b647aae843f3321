"""`gpudebug export`."""

import argparse

from gpudebug import api
from gpudebug.views.export import WRITERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a recording, or another tool's file")
    parser.add_argument("output", metavar="OUT")
    parser.add_argument("--format", choices=WRITERS, help="default: by OUT's suffix")


def run(arguments: argparse.Namespace) -> int:
    for path in api.load(arguments.path).export(arguments.output, arguments.format):
        print(f"Wrote {path}.")
    return 0
