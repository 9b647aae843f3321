"""Compares a replay's variables with the original's, by means that the product does not share."""

import inspect
import re
import sys

import numpy as np


def arrays_in(value, path="", depth=5):
    """Yields `(path, contents)` for every array and NumPy number in the value, and every mask."""
    sparse = sys.modules.get("scipy.sparse")
    first = value.flat[0] if isinstance(value, np.ndarray) and value.size else value
    if type(first).__module__.startswith("matplotlib"):  # plots are not replayed
        return
    if isinstance(value, np.ma.MaskedArray):
        yield from arrays_in(np.ma.getmaskarray(value), f"{path}.mask")
        yield from arrays_in(np.asarray(value), path)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        items = value.ravel().tolist()
        yield path, (value.shape, re.sub("0x[0-9a-fA-F]+", "", repr(items)))
        yield from arrays_in(items, path, depth - 1) if depth else ()
    elif isinstance(value, np.ndarray):
        is_exact = value.dtype.kind in "biufcmMSU" and value.dtype.char not in "gG"
        items = value.tobytes() if is_exact else repr(value.tolist())
        yield path, (value.shape, str(value.dtype), items)
    elif isinstance(value, np.number):
        yield from arrays_in(np.asarray(value), path)
    elif sparse and sparse.issparse(value):
        yield from arrays_in(value.toarray(), path)
    elif type(value).__name__ in ("DataFrame", "Series", "Index"):
        yield from arrays_in(value.to_numpy(), path)
    elif depth and not (inspect.ismodule(value) or inspect.isclass(value)):
        items = getattr(value, "__dict__", {}).items()
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in list(items):
            yield from arrays_in(item, f"{path}[{key!r}]", depth - 1)


def mismatches(original, replayed, names):
    """The paths of the arrays in these variables that the replay has otherwise, or lacks.

    A replay may keep the arrays of a container that it does not rebuild in variables of their own.
    """
    wrong = []
    for name in names:
        expected = arrays_in(original[name], name)
        if name in replayed:
            found = dict(arrays_in(replayed[name], name))
            wrong += [path for path, contents in expected if found.get(path) != contents]
        elif expected := list(expected):
            anywhere = {contents for _, contents in arrays_in(replayed, depth=6)}
            wrong += [path for path, contents in expected if contents not in anywhere]
    return wrong


def variables_of(path):
    """Runs a replay's script here, without its own check."""
    namespace = {"__file__": str(path)}
    exec(path.read_text().partition("\ncheck_results(")[0], namespace)
    return namespace
