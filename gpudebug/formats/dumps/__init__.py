"""Tensor dumps: the DumpData container, other tools' dump folders, and export."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpudebug.formats.dumps.assembler import DumpAssembler as DumpAssembler
    from gpudebug.formats.dumps.builder import DumpDataBuilder as DumpDataBuilder
    from gpudebug.formats.dumps.container import encode_header as encode_header


def __getattr__(name: str) -> Any:
    """Imports these names on first use: `load` often asks this package, and they need protobuf."""
    match name:
        case "DumpAssembler":
            from gpudebug.formats.dumps import assembler

            return assembler.DumpAssembler
        case "DumpDataBuilder":
            from gpudebug.formats.dumps import builder

            return builder.DumpDataBuilder
        case "encode_header":
            from gpudebug.formats.dumps import container

            return container.encode_header
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
