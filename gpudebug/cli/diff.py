"""`gpudebug diff`."""

import argparse

from gpudebug import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="a recording, or another tool's file or folder")
    parser.add_argument("after", metavar="B", help="the later run")
    for flag, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        text = f"the {kind} error allowed between tensors (default: what suits their dtypes)"
        parser.add_argument(flag, type=float, metavar="X", help=text)


def run(arguments: argparse.Namespace) -> int:
    print(api.diff(arguments.before, arguments.after, rtol=arguments.rtol, atol=arguments.atol))
    return 0
