"""`%export_replay`."""

import argparse

from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand

from gpudebug import api
from gpudebug.magics.arguments import help_text, parse, usage_errors
from gpudebug.replay import flags

PARSER = argparse.ArgumentParser(
    prog="%export_replay",
    description="Write the calls of the latest recording, or its PyTorch operator that gave NaN "
    "or inf, as a notebook or script that runs without gpudebug.",
)
flags.add_flags(PARSER)


@magics_class
class ReplayMagics(Magics):
    """The line magic that writes a recording's calls as a script or notebook."""

    @no_var_expand
    @line_magic
    def export_replay(self, line: str) -> None:
        arguments = parse(PARSER, line)
        with usage_errors():
            print(api.last().export_replay(arguments.path, **flags.given_flags(arguments)))

    export_replay.__doc__ = help_text(PARSER)
