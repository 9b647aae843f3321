"""`%gpu_recover`."""

import argparse
import sys
from typing import Any

from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand

from gpudebug.capture.muting import muted
from gpudebug.capture.whereabouts import whereabouts
from gpudebug.magics import frontend
from gpudebug.magics.arguments import check_variable_name, help_text, parse, usage_errors
from gpudebug.recording import Recording
from gpudebug.store import cache, recovery
from gpudebug.views.recovery import choice_text, list_text, reminder_text

PARSER = argparse.ArgumentParser(
    prog="%gpu_recover",
    description="Open the recording of a traced cell whose kernel died or was restarted.",
)
PARSER.add_argument(
    "id", nargs="?", metavar="ID", help="default: this notebook's latest, or else the latest of all"
)
PARSER.add_argument("-l", "--list", action="store_true", help="list them all, with their ids")
PARSER.add_argument("-o", "--output", metavar="NAME", help="bind the recording to this variable")
PARSER.add_argument("-q", "--quiet", action="store_true", help="show no report")


@magics_class
class RecoveryMagics(Magics):
    """The line magic that lists and opens unfinished recordings."""

    shell: Any

    @line_magic
    @no_var_expand
    def gpu_recover(self, line: str) -> None:
        arguments, here = parse(PARSER, line), whereabouts()
        if arguments.output:
            check_variable_name(arguments.output)
        with usage_errors(), muted():
            if arguments.list:
                print(list_text(recovery.leftovers(here), PARSER.prog))
                return
            found = recovery.recover(here, arguments.id)
            if arguments.output:
                self.shell.user_ns[arguments.output] = Recording(found.trace)
            text, trace = choice_text(found, "kernel" in here, PARSER.prog), found.trace
            print(text, file=sys.stderr if arguments.quiet else sys.stdout)
            if not arguments.quiet:
                frontend.cell_view(self.shell)(lambda: trace, PARSER.prog).finish(trace)

    gpu_recover.__doc__ = help_text(PARSER)


def remind() -> None:
    """Mentions the latest unfinished recording once. Another notebook's is left for it to hear."""
    for left in recovery.leftovers(whereabouts()):
        if left.is_own or (left.meta and "notebook" not in left.meta):
            if cache.mention(left.path, "mentioned-at-home" if left.is_own else "mentioned"):
                print(reminder_text(left))
            return
