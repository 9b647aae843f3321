"""`gpudebug recover`."""

import argparse
from pathlib import Path

from gpudebug.capture.whereabouts import whereabouts
from gpudebug.recording import Recording
from gpudebug.store import recovery
from gpudebug.views.reader import at_shell
from gpudebug.views.recovery import choice_text, list_text
from gpudebug.views.text import report_text

_COMMAND = "gpudebug recover"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="default: the latest")
    parser.add_argument("-l", "--list", action="store_true", help="list them all, with their ids")
    parser.add_argument("-o", "--output", type=Path, metavar="PATH", help="also save it")


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        print(list_text(recovery.leftovers(whereabouts()), _COMMAND))
        return 0
    found = recovery.recover(whereabouts(), arguments.id)
    saved = arguments.output and Recording(found.trace).save(arguments.output)
    print(choice_text(found, False, _COMMAND), end="\n\n")
    print(report_text(found.trace, at_shell(saved or found.trace.path)))
    if saved:
        print(f"Saved to {saved}.")
    return 0
