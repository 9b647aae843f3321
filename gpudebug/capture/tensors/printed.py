"""Finds the words "nan" and "inf" in what is about to be shown."""

import gc
import itertools
import re
from collections.abc import Iterator
from typing import Any

from gpudebug.analysis.tensors.nonfinite.calls import INF, NAN
from gpudebug.capture.tensors.arrays import CODE

MAX_SEARCHED = 20_000  # objects inside one value
MAX_CHARACTERS = 10_000
_WORDS = {NAN: re.compile(r"(?<![\w.])(nan|NaN)(?!\w)"), INF: re.compile(r"(?<![\w.])inf(?!\w)")}


def kinds_in(value: Any) -> list[str]:
    text = " ".join(each[:MAX_CHARACTERS] for each in _texts(value))
    return [kind for kind, word in _WORDS.items() if word.search(text)]


def _texts(value: Any) -> Iterator[str]:
    """Those inside it, such as the cells of a table. Its own `str` could have effects."""
    todo, seen = [value], {id(value)}
    for item in itertools.islice(todo, MAX_SEARCHED):
        if type(item) is str:
            yield item
        elif not issubclass(type(item), CODE):
            inner = dict.values(item) if issubclass(type(item), dict) else gc.get_referents(item)
            news = [each for each in itertools.islice(inner, MAX_SEARCHED) if id(each) not in seen]
            seen.update(map(id, news))
            todo += news
