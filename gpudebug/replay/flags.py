"""The options of an export as flags, for `gpudebug replay` and `%export_replay`."""

import argparse
from typing import Any

_NAMES = ("verify", "on_numpy", "synchronize", "reduce", "start_at", "timeout")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Flags that are not given stay out of the parsed namespace."""
    parser.add_argument(
        "path", metavar="PATH", help="the notebook (.ipynb) or script (.py) to write"
    )
    options = parser.add_argument_group("replay options", argument_default=argparse.SUPPRESS)
    options.add_argument(
        "--verify", action="store_true", help="run it in a fresh process and compare the results"
    )
    options.add_argument(
        "--on-numpy", action="store_true", help="run CuPy's calls on NumPy, so that it needs no GPU"
    )
    options.add_argument(
        "--synchronize",
        action="store_true",
        help="wait for the GPU after each call, to pin a delayed CUDA error on its kernel",
    )
    options.add_argument(
        "--reduce",
        nargs="?",
        const=True,
        metavar="TARGET",
        help="keep only what TARGET needs, then verify; TARGET is error (the default), nan, "
        "a call id, a variable, or the kind of a finding of --check",
    )
    options.add_argument(
        "--start-at",
        type=int,
        metavar="CALL_ID",
        help="load what earlier calls computed instead of making those calls, then verify",
    )
    options.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="stop a verifying run after this (600)"
    )


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in _NAMES}
