"""Safely loads an untrusted pickle that holds only dicts, lists, tuples and scalars."""

import io
import pickle
from pathlib import Path
from typing import Any, NoReturn

from gpudebug.errors import FormatError
from gpudebug.formats import _plain_pickle
from gpudebug.progress import Progress

MAX_CONTAINERS = 50_000_000
MAX_DEPTH = 64


class _NoGlobals(pickle.Unpickler):
    """An unpickler that refuses every class and function, and so can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


class _Watched(io.RawIOBase):
    """Bytes as a file that advances a progress bar as it is read."""

    def __init__(self, data: bytes, bar: Progress) -> None:
        self._source, self._bar = io.BytesIO(data), bar

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._source.readinto(buffer)
        self._bar.update(count)
        return count


def loads(data: bytes, path: Path) -> Any:
    """Unpickles the data.

    The result may share objects or contain itself, so code that walks it must limit its work.
    """
    problem, offset = _plain_pickle.first_problem(data, MAX_CONTAINERS, MAX_DEPTH)
    if problem:
        cause = {
            "opcode": "holds more than plain data: classes, functions and sets are never loaded, "
            "as a pickle could run code through them",
            "key": "has a dictionary key that is not text or a small number",
            "deep": f"nests more than {MAX_DEPTH} deep, which is the limit",
            "many": f"has more than {MAX_CONTAINERS:,} lists and dictionaries, which is the limit",
            "cut": "is cut short",
            "damaged": "is damaged",
        }[problem]
        raise FormatError(f"{path} is a pickle that {cause} (at byte {offset:,}).")
    try:
        with Progress(desc=f"Unpickling {path.name}", total=len(data), unit="B") as bar:
            return _NoGlobals(io.BufferedReader(_Watched(data, bar), 1 << 20)).load()
    except (
        pickle.UnpicklingError,
        AttributeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise FormatError(f"{path} is a damaged pickle: {error}.") from None
