"""Tensor dumps: the DumpData container, other tools' dump folders, export and comparison."""

from typing import TYPE_CHECKING, Any

from gpudebug.plugins import resolve

if TYPE_CHECKING:
    from gpudebug.formats.dumps.assembler import DumpAssembler as DumpAssembler
    from gpudebug.formats.dumps.builder import DumpDataBuilder as DumpDataBuilder
    from gpudebug.formats.dumps.container import encode_header as encode_header

# Resolved on first use: every `load` asks this package's reader, and few need protobuf.
_HOMES = {"DumpAssembler": "assembler", "DumpDataBuilder": "builder", "encode_header": "container"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve(f"formats.dumps.{_HOMES[name]}:{name}")
