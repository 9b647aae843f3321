"""GPU debugging for Jupyter: `%load_ext gpudebug`, then put `%%trace_alloc` on a cell."""

import importlib
from typing import TYPE_CHECKING, Any

from gpudebug.capture.vitals import registry as _vitals  # noqa: F401  (prints them at exit)
from gpudebug.version import VERSION as __version__

if TYPE_CHECKING:
    from gpudebug.api import diff as diff
    from gpudebug.api import holders as holders
    from gpudebug.api import last as last
    from gpudebug.api import load as load
    from gpudebug.api import record as record
    from gpudebug.api import recover as recover
    from gpudebug.api import release as release
    from gpudebug.capture.vitals.registry import read_vitals as read_vitals
    from gpudebug.capture.vitals.registry import set_vital as set_vital
    from gpudebug.capture.vitals.registry import vitals_enabled as vitals_enabled
    from gpudebug.errors import DeviceAssertError as DeviceAssertError
    from gpudebug.errors import ErrorKind as ErrorKind
    from gpudebug.errors import GpudebugError as GpudebugError
    from gpudebug.errors import NonFiniteError as NonFiniteError
    from gpudebug.formats.dumps import DumpAssembler as DumpAssembler
    from gpudebug.formats.dumps import DumpDataBuilder as DumpDataBuilder
    from gpudebug.log import get_logger as get_logger
    from gpudebug.log import set_log_level as set_log_level
    from gpudebug.recording import Recording as Recording

# Resolved on first use, so that `import gpudebug` costs milliseconds.
_HOMES = {
    "DumpAssembler": "gpudebug.formats.dumps",
    "DumpDataBuilder": "gpudebug.formats.dumps",
    "ErrorKind": "gpudebug.errors",
    "GpudebugError": "gpudebug.errors",
    "NonFiniteError": "gpudebug.errors",
    "DeviceAssertError": "gpudebug.errors",
    "Recording": "gpudebug.recording",
    "diff": "gpudebug.api",
    "get_logger": "gpudebug.log",
    "holders": "gpudebug.api",
    "last": "gpudebug.api",
    "load": "gpudebug.api",
    "load_ipython_extension": "gpudebug.magics",
    "read_vitals": "gpudebug.capture.vitals.registry",
    "record": "gpudebug.api",
    "recover": "gpudebug.api",
    "release": "gpudebug.api",
    "set_log_level": "gpudebug.log",
    "set_vital": "gpudebug.capture.vitals.registry",
    "unload_ipython_extension": "gpudebug.magics",
    "vitals_enabled": "gpudebug.capture.vitals.registry",
}
__all__ = ["__version__"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpudebug' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
