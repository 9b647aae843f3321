"""The helpers of a PyTorch operator's replay, which gets a copy of them.

They may rely on PyTorch and the standard library only. gpudebug reads this file as text.
"""

from pathlib import Path
from typing import Any

import torch

DATA_FILE = Path()  # a replay sets it with `find_data`


def gpu_or_cpu(index: int) -> Any:
    """The original's GPU, or else the first one, or else the CPU."""
    count = torch.cuda.device_count()
    return torch.device(f"cuda:{index if index < count else 0}" if count else "cpu")


def load_tensor(
    offset: int, shape: Any, dtype: Any, strides: Any = None, device: Any = "cpu"
) -> Any:
    """A new tensor from the data file."""
    values = torch.empty(shape, dtype=dtype)
    if values.numel():
        with DATA_FILE.open("rb") as file:
            file.seek(offset)
            data = bytearray(file.read(values.numel() * values.element_size()))
        values = torch.frombuffer(data, dtype=dtype).reshape(shape)
    strides = strides or values.stride()
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(values)


def count_nonfinite(*tensors: Any) -> tuple[int, int]:
    """How many NaN, and how many inf."""
    wide = [x.float() if x.element_size() == 1 else x for x in tensors if x is not None]
    nans = sum(int(x.isnan().sum()) for x in wide)
    return nans, sum(int((x.isinf() & ~x.isnan()).sum()) for x in wide)


def check(what: str, *tensors: Any, original: Any = None) -> None:
    """Raises unless they hold the `original` numbers of NaN and inf, or without those, any."""
    found = count_nonfinite(*tensors)
    said = f"{what}: {found[0]:,} NaN and {found[1]:,} inf"
    if original and found != original:
        raise AssertionError(f"{said}, where the original had {original[0]:,} and {original[1]:,}.")
    if not any(found):
        raise AssertionError(f"{said}, where the original had some.")
    print(f"{said}{', as in the original' if original else ''}.")
