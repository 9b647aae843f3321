"""The helpers of exported code. A replay gets a copy of those that it uses, and nothing else.

They may rely on NumPy and the standard library only, and on CuPy once they meet a device array.
What they import from `digests` is copied as well.
"""

import io
import os
import pickle
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from gpudebug.store.calls.digests import checksum_of

DATA_FILE = Path()  # a replay sets it with `find_data`


def find_data(name: str, mark: str, *other_places: str) -> Path:
    """The data file: at GPUDEBUG_DUMP_PREFIX or beside this file. It ends with `mark`."""
    places = [Path(globals().get("__file__", name)).with_name(name), *map(Path, other_places)]
    if prefix := os.environ.get("GPUDEBUG_DUMP_PREFIX"):
        places.insert(0, Path(prefix, name) if Path(prefix).is_dir() else Path(prefix + name))
    found = [place.resolve() for place in places if place.is_file()]
    for place in found:
        with place.open("rb") as file:
            file.seek(max(place.stat().st_size - len(mark), 0))
            if file.read() == mark.encode():
                return place
    if found:
        raise ValueError(f"{found[0]} is cut short, or belongs to another replay.")
    raise FileNotFoundError(f"Put {name} beside this replay, or set GPUDEBUG_DUMP_PREFIX.")


def load_array(offset: int, shape: Any, dtype: Any, order: Any = "C", device: Any = None) -> Any:
    """A new array from the data file, on the host or on the GPU numbered `device`."""
    array = np.empty(shape, dtype, order)
    if array.nbytes:
        with DATA_FILE.open("rb") as file:
            file.seek(offset)
            file.readinto(array.ravel("K").view(np.uint8).data)
    if device is None:
        return array
    import cupy

    with cupy.cuda.Device(device):
        return cupy.asarray(array, blocking=True)


def new_buffer(nbytes: int, device: Any = None) -> Any:
    """Memory that several arrays share."""
    if device is None:
        return np.empty(nbytes, np.uint8)
    import cupy

    with cupy.cuda.Device(device):
        return cupy.empty(nbytes, np.uint8)


def view_of(array: Any, delta: int, shape: Any, dtype: Any, strides: Any = None) -> Any:
    """Another array in the memory of `array`, starting `delta` bytes after its first item."""
    if not isinstance(array, np.ndarray):
        import cupy

        return cupy.ndarray(shape, dtype, array.data + delta, strides)
    interface = {"data": (array.ctypes.data + delta, False), "shape": shape, "strides": strides}
    interface.update(typestr=f"|V{np.dtype(dtype).itemsize}", version=3)
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array)).view(dtype)


def overwrite(array: Any, values: Any) -> None:
    """`array[...] = values`, also where the array is read-only or on a GPU."""
    if isinstance(array, np.ndarray):
        view_of(array, 0, array.shape, array.dtype, array.strides)[...] = values
        return
    import cupy

    with array.device:
        if array.flags.c_contiguous:
            array.set(values)
        else:
            array[...] = cupy.asarray(values)
        cupy.cuda.get_current_stream().synchronize()


def load_into(array: Any, delta: int, offset: int, nbytes: int) -> None:
    """Copies bytes of the data file to `delta` bytes after the first item of `array`."""
    overwrite(view_of(array, delta, (nbytes,), np.uint8), load_array(offset, nbytes, np.uint8))


def load_object(offset: int, nbytes: int, *parts: Any) -> Any:
    """Unpickles a long literal or a library's object, which may be built on `parts`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: Any) -> Any:
            return parts[int(index)]

    return Unpickler(io.BytesIO(load_array(offset, nbytes, np.uint8))).load()


def same_entropy(*numbers: int) -> Any:
    """Gives NumPy the random bits that it drew from the system in the original run."""
    return mock.patch("numpy.random.bit_generator.randbits", side_effect=numbers)


@contextmanager
def caught(error_name: str) -> Iterator[None]:
    """The original run raised this error here, and carried on."""
    try:
        yield
    except Exception as error:
        if error_name and type(error).__name__ != error_name:
            raise
    else:
        raise AssertionError(f"The original run raised {error_name or 'an error'} here.")


def on_host(array: Any) -> Any:
    if type(array).__module__.startswith("cupy"):
        array.device.synchronize()
        return array.get(order="A")
    return np.asarray(array)


def compare(
    name: str, array: Any, shape: Any, dtype: Any, crc32: int, sample: Any, exact: bool = True
) -> str:
    """How an array differs from the original, of which `sample` has evenly spaced items."""
    array = on_host(array)
    if array.shape != shape or (exact and array.dtype != dtype):
        return f"{name} is {array.dtype} {array.shape}, not {np.dtype(dtype)} {shape}"
    checksum = 0
    for start in range(0, array.size, 65536):
        checksum = zlib.crc32(array.flat[start : start + 65536].tobytes(), checksum)
    if checksum == crc32:
        return ""
    if sample is None:
        return f"{name} has other contents"
    step = array.size // sample.size
    values = array.flat[: sample.size * step : step]
    same = (values == sample) | ((values != values) & (sample != sample))
    if sample.dtype.kind in "fc":
        tolerance = np.finfo(sample.dtype).eps ** 0.5
        scale = np.abs(sample[np.isfinite(sample)]).max(initial=0)
        close = np.isclose(values, sample, tolerance, tolerance * scale, equal_nan=True)
        if close.all() and not exact:
            return ""
        if close.all() and not same.all():
            return f"{name} differs in its last digits, as rounding would"
        same |= close
    if same.all():
        # Equal values have other bytes in another dtype, or in the padding of a record.
        equal = array.dtype != dtype or (sample.dtype.char in "gGV" and sample.size == array.size)
        return "" if equal else f"{name} has other contents"
    first = same.argmin()
    index = ", ".join(map(str, np.unravel_index(first * step, shape)))
    return f"{name}[{index or '()'}] is {values[first]!s}, not {sample[first]!s}"


def compare_object(name: str, value: Any, checksum: int) -> str:
    """For a mask, an array of objects, a sparse matrix or anything else that holds numbers."""
    return "" if checksum_of(value) == checksum else f"{name} has other contents"


def expect_nonfinite(name: str, *arrays: Any) -> str:
    finite = all(np.isfinite(on_host(array)).all() for array in arrays)
    return f"{name} holds no NaN or inf" if finite else ""


def check_results(*differences: str) -> None:
    if any(differences):
        raise AssertionError("Not as in the original run: " + "; ".join(filter(None, differences)))
    print(f"Results checked: {len(differences)}. All are as in the original run.")
