"""`%gpu_holders` and `%gpu_release`."""

import argparse

from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand

from gpudebug.magics.arguments import help_text, parse, usage_errors


def _row_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


HOLDERS = argparse.ArgumentParser(
    prog="%gpu_holders",
    description="Show where each GPU's memory is, and who holds the live buffers of CuPy, NumPy, "
    "PyTorch, JAX and RMM. gpudebug.holders() returns every buffer as a table.",
)
HOLDERS.add_argument("-n", type=_row_count, default=15, help="list N holders (default 15)")

RELEASE = argparse.ArgumentParser(
    prog="%gpu_release",
    description="Let go of arrays that only output history, the last traceback, reference cycles "
    "or FFT plan caches hold, and return idle pool blocks. Your variables stay as they are.",
)
RELEASE.add_argument("--dry-run", action="store_true", help="only tell what would be released")


@magics_class
class MemoryMagics(Magics):
    """The line magics that list who holds memory, and release it."""

    @no_var_expand
    @line_magic
    def gpu_holders(self, line: str) -> None:
        from gpudebug.capture import survivors
        from gpudebug.capture.muting import muted
        from gpudebug.views.holders import holders_text

        limit = parse(HOLDERS, line).n
        with usage_errors(), muted():
            print(holders_text(survivors.sources(), limit))

    @no_var_expand
    @line_magic
    def gpu_release(self, line: str) -> None:
        from gpudebug import api

        dry_run = parse(RELEASE, line).dry_run
        with usage_errors():
            print(api.release(dry_run=dry_run))

    gpu_holders.__doc__ = help_text(HOLDERS)
    gpu_release.__doc__ = help_text(RELEASE)
