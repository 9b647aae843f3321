"""Reads the samples that a `Meter` keeps (see capture/_watcher_src/meter.h)."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpudebug.store.tables.process import PROCESS_SAMPLES

_PREFIX, _SUFFIX = "process-", ".bin"
_HEADER = struct.Struct("=4i")
_NUMBERS = [
    *("time_ns", "span_ns", "nbytes"),
    *("grown_bytes", "allocated_bytes", "reserved_bytes", "python_bytes"),
]
_PLACE = ["filename", "lineno", "callee_filename", "callee", "inner_filename", "flags"]
_SAMPLE = np.dtype([*((name, "i8") for name in _NUMBERS), *((name, "i4") for name in _PLACE)])
_FLAGS = {"counted": 1, "own": 2, "compiling": 4, "exact": 8}
_USER_TEXT = b"u"


def path_for(folder: Path, device: str) -> Path:
    return folder / f"{_PREFIX}{device.replace(':', '_')}{_SUFFIX}"


def decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


class Series:
    """One device's samples, as they were when this was made."""

    def __init__(self, path: Path) -> None:
        self.device = path.stem.removeprefix(_PREFIX).replace("_", ":")
        with path.open("rb", buffering=0) as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")  # it may be just being made
            text_capacity, capacity, text_length, state = _HEADER.unpack(header)
            count, half = divmod(state, 2)
            size = _HEADER.size + text_capacity + 2 * capacity * _SAMPLE.itemsize
            fits = 0 <= count <= capacity and 0 <= text_length <= text_capacity
            if not fits or (count and size > path.stat().st_size):
                raise ValueError(f"{path.name} is cut short")
            self._texts = file.read(text_length)
            file.seek(_HEADER.size + text_capacity + half * capacity * _SAMPLE.itemsize)
            self._samples = np.frombuffer(file.read(count * _SAMPLE.itemsize), _SAMPLE)

    def user_files(self) -> set[str]:
        return {decoded(text[1:]) for text in self._texts.split(b"\0") if text[:1] == _USER_TEXT}

    def table(self, display_name: Callable[[str], str]) -> pa.Table:
        samples = self._samples
        columns: dict[str, object] = {name: samples[name].astype("i8") for name in _NUMBERS}
        columns |= {name: samples["flags"] & bit != 0 for name, bit in _FLAGS.items()}
        for name in ("filename", "callee_filename", "callee", "inner_filename"):
            offsets = samples[name].tolist()
            texts = {at: self._text(at) for at in set(offsets)}
            if name == "filename":
                texts = {at: text and display_name(text) for at, text in texts.items()}
            columns[name] = pa.array([texts[at] for at in offsets], pa.string())
        columns["lineno"] = samples["lineno"].astype("i8").clip(0)
        columns["device"] = pa.array([self.device] * len(samples), pa.string())
        return pa.table(
            {name: columns[name] for name in PROCESS_SAMPLES.columns if name in columns}
        )

    def _text(self, offset: int) -> str:
        return decoded(self._texts[offset + 1 :].partition(b"\0")[0]) if offset >= 0 else ""


def read(folder: Path) -> list[Series]:
    return [Series(path) for path in sorted(folder.glob(f"{_PREFIX}*{_SUFFIX}"))]


def table(series: list[Series], display_name: Callable[[str], str]) -> pa.Table:
    return pa.concat_tables([each.table(display_name) for each in series])
