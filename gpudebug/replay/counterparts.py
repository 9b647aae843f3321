"""What NumPy and SciPy call the things that CuPy has."""

import functools
import pkgutil

from gpudebug.replay.text import dotted_name
from gpudebug.store.calls import Named

DEVICE_KEYWORDS = ("stream", "blocking", "plan")
_MODULES = {"cupyx.scipy": "scipy", "cupy": "numpy"}
_RENAMED = {
    "cupyx.scatter_add": "add.at",
    "cupyx.scatter_max": "maximum.at",
    "cupyx.scatter_min": "minimum.at",
    "cupyx.empty_pinned": "empty",
    "cupyx.empty_like_pinned": "empty_like",
    "cupyx.zeros_pinned": "zeros",
    "cupyx.zeros_like_pinned": "zeros_like",
}


@functools.lru_cache(maxsize=4096)
def counterpart(name: Named) -> Named:
    """Its name in NumPy or SciPy if they have it, else `name` itself."""
    if renamed := _RENAMED.get(str(name)):
        return Named("numpy", renamed)
    for ours, theirs in _MODULES.items():
        if f"{name.module}.".startswith(f"{ours}.") and ".random" not in name.module:
            module = theirs + name.module.removeprefix(ours)
            if any(part.startswith("_") for part in module.split(".")):
                break  # importing a `__main__` would run it
            try:
                pkgutil.resolve_name(f"{dotted_name(module)}:{dotted_name(name.name)}")
            except (ImportError, AttributeError):
                break
            return Named(module, name.name)
    return name
