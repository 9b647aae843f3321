"""Lists a file that holds one operator's DumpData.

The TLV dumps of Ascend Nano chips are another format, which is not read.
"""

from dataclasses import replace
from pathlib import Path

from gpudebug.formats.dumps import container, names, opdebug
from gpudebug.formats.dumps.container import LENGTH_BYTES, Contents
from gpudebug.formats.dumps.found import FileData, Found, FoundTensor

# An old dump is one protobuf with the values inside, so listing it means reading all of it.
MAX_BARE_BYTES = 1 << 30
_BARE_STARTS = (b"\x0a", b"\x10", b"\x1a", b"\x22")  # the tags of DumpData's first four fields


def is_container(head: bytes) -> bool:
    try:
        end = container.header_end(head)
        container.check_header_fits(end, len(head))
        container.decode(head[LENGTH_BYTES:end])
    except ValueError:
        return False
    return True


def list_container(path: Path, name: str, found: Found) -> None:
    nbytes = path.stat().st_size
    contents = _contents(path, nbytes)
    header = contents.header
    operator = names.parse_operator(name) or names.Operator(
        header.op_name.rpartition("/")[2] or name, header.op_name
    )
    if not operator.stamp_us and header.dump_time < 10**16:
        operator = replace(operator, stamp_us=header.dump_time)
    data = FileData(path)
    if name.lower().startswith("opdebug."):
        found.overflows += [
            (path, row | {"slot": slot})
            for (io, slot), payload in contents.payloads.items()
            if io == "output"
            for row in opdebug.overflow_rows(payload.stored(data()).tobytes())
        ]
        return
    for (io, slot), payload in contents.payloads.items():
        if io in ("input", "output"):
            columns = payload.columns() | {"module": header.op_name or operator.name}
            found.tensors.append(FoundTensor(path, operator, io, slot, columns, data))
    if header.buffer or header.space:
        found.remarks.append(
            "Buffers and workspaces are not listed as tensors; DumpDataBuilder returns them."
        )
    if nbytes > contents.end:
        found.remarks.append("Bytes after the payloads that a header lists were ignored.")


def _contents(path: Path, nbytes: int) -> Contents:
    with path.open("rb") as file:
        start = file.read(LENGTH_BYTES)
        try:
            end = container.header_end(start)
            container.check_header_fits(end, nbytes)
        except ValueError:
            may_be_bare = start.startswith(_BARE_STARTS) and nbytes <= MAX_BARE_BYTES
            if may_be_bare and (bare := _bare_contents(start + file.read())):
                return bare
            raise
        contents = container.parse_header(file.read(end - LENGTH_BYTES))
    container.check_payloads_fit(contents, nbytes)
    return contents


def _bare_contents(encoded: bytes) -> Contents | None:
    try:
        header = container.decode(encoded)
    except ValueError:
        return None
    # Any place in the file with the same bytes serves as a payload's offset.
    payloads = {
        (io, slot): container.describe(header, io, slot, encoded.find(entry.data), len(entry.data))
        for io, slot, entry in container.entries(header)
    }
    return Contents(header, payloads, len(encoded)) if payloads else None
