"""Phrases that the findings of several checks share."""

import re
from collections.abc import Sequence

_TAKES_A_SUBSCRIPT = re.compile(r"[A-Za-z_]\w*(\.\w+|\[[^][]*\])*")


def element(name: str, position: Sequence[int], unnamed: str) -> str:
    """Such as "`targets[3]`", "[3] of `i + 1`" or "[3] of the labels"."""
    whole, subscript = f"`{name}`" if name else unnamed, str(list(position))
    if not position:
        return whole
    return (
        f"`{name}{subscript}`" if _TAKES_A_SUBSCRIPT.fullmatch(name) else f"{subscript} of {whole}"
    )
