"""Converts a tensor from a device's padded, blocked layout back to its logical one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
MAX_RANK = 32

# DumpData's `format` codes, from 0.
_FORMATS = """
    NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0
    FRACTAL_DECONV_TRANSPOSE FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 CHWN
    FRACTAL_DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0 BN_WEIGHT FILTER_HWCK HASHTABLE_LOOKUP_LOOKUPS
    HASHTABLE_LOOKUP_KEYS HASHTABLE_LOOKUP_VALUE HASHTABLE_LOOKUP_OUTPUT HASHTABLE_LOOKUP_HITS
    C1HWNCoC0 MD NDHWC FRACTAL_ZZ FRACTAL_NZ NCDHW DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC DHWNC
    FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM FRACTAL_Z_G RESERVED ALL NULL ND_RNN_BIAS FRACTAL_ZN_RNN
    YUV YUV_A NCL FRACTAL_Z_WINO C1HWC0 FRACTAL_NZ_C0_16 FRACTAL_NZ_C0_32 FRACTAL_NZ_C0_2
    FRACTAL_NZ_C0_4 FRACTAL_NZ_C0_8
"""
FORMAT_NAMES = dict(enumerate(_FORMATS.split()))
FORMAT_CODES = {name: code for code, name in FORMAT_NAMES.items()}

# These only name the axes of a row-major array.
PLAIN = {
    *["", "DefaultFormat", "ND", "NCHW", "NHWC", "CHWN", "HWCN", "NDHWC", "NCDHW", "DHWCN"],
    *["DHWNC", "CN", "NC", "NCL"],
}
_OTHER_ORDERS = {"NC1HWC0": ["NHWC"], "NDC1HWC0": ["NDHWC"], "FRACTAL_Z": ["HWCN", "NHWC"]}
COLUMN_MAJOR = "column-major"
BYTES = "bytes"  # not decoded at all


def format_name(code: int) -> str:
    return FORMAT_NAMES.get(code, f"format {code}")


def is_possible(shape: Shape) -> bool:
    """Whether NumPy could make an array of this shape, even an empty one."""
    return len(shape) <= MAX_RANK and math.prod(length or 1 for length in shape) < 1 << 59


def is_blocked(layout: str) -> bool:
    return layout in _BLOCKED


def why_raw(layout: str) -> str:
    """The note for a tensor that comes without a logical shape."""
    if layout in PLAIN:
        return ""
    if is_blocked(layout):
        return f"raw: the dump does not give the logical shape of this {layout} tensor"
    return f"raw: layout {layout} is unknown"


def fit(layout: str, stored: Shape, logical: Shape, groups: int, original: str) -> str | None:
    """The name that `to_logical` uses for this layout, or None if the two shapes do not match.

    A dump names the `original` axis order of outputs only. If there is none that fits, the order is
    channels-first, or else the one other order that fits.
    """

    def fits(order: str) -> bool:
        try:
            expected = _BLOCKED[layout][0](_channels_first(logical, order), stored[-1], groups)
        except (ValueError, IndexError, ZeroDivisionError):
            return False
        return _squeezed(expected) == _squeezed(stored)

    others = [name for name in _OTHER_ORDERS.get(layout, ()) if len(name) == len(logical)]
    others = list(filter(fits, others))
    if original in others:
        return f"{layout} as {original}"
    if fits(""):
        return layout
    return f"{layout} as {others[0]}" if len(others) == 1 else None


def to_logical(stored: NDArray[Any], layout: str, shape: Shape, groups: int) -> NDArray[Any]:
    """`layout` may end in the order of the logical axes: `NC1HWC0 as NHWC`."""
    if layout == COLUMN_MAJOR:
        return stored.T
    name, _, order = layout.partition(" as ")
    device_shape, unpack = _BLOCKED[name]
    unpacked_shape = _channels_first(shape, order)
    blocked = stored.reshape(device_shape(unpacked_shape, stored.shape[-1], groups))
    if 0 in shape:
        return np.empty(shape, stored.dtype)
    unpacked = unpack(blocked, unpacked_shape, groups)
    if order:
        return unpacked.transpose([_canonical(order).index(axis) for axis in order])
    return unpacked.reshape(shape)


def _canonical(order: str) -> str:
    return "NCDHW" if "D" in order else "NCHW"


def _channels_first(shape: Shape, order: str) -> Shape:
    return tuple(shape[order.index(axis)] for axis in _canonical(order)) if order else shape


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _blocks(length: int, block: int) -> int:
    return -(-length // block)


def _nchw(shape: Shape) -> Shape:
    """MindSpore's rule for a lower rank: the axes are C, H and W, in that order."""
    return shape if len(shape) >= 4 else (1, *shape, 1, 1, 1)[:4]


def _join_channels(blocked: NDArray[Any], channels: int) -> NDArray[Any]:
    """(N, C1, C0, ...) to (N, C, ...), copying each kept element once."""
    batch, _, c0, *rest = blocked.shape
    joined = np.empty((batch, channels, *rest), blocked.dtype)
    for block, start in enumerate(range(0, channels, c0)):
        joined[:, start : start + c0] = blocked[:, block, : channels - start]
    return joined


def _nc1hwc0_shape(shape: Shape, c0: int, groups: int) -> Shape:
    n, c, h, w = _nchw(shape)
    return n, _blocks(c, c0), h, w, c0


def _from_nc1hwc0(blocked: NDArray[Any], shape: Shape, groups: int) -> NDArray[Any]:
    return _join_channels(blocked.transpose(0, 1, 4, 2, 3), _nchw(shape)[1])


def _ndc1hwc0_shape(shape: Shape, c0: int, groups: int) -> Shape:
    n, c, d, h, w = shape
    return n, d, _blocks(c, c0), h, w, c0


def _from_ndc1hwc0(blocked: NDArray[Any], shape: Shape, groups: int) -> NDArray[Any]:
    return _join_channels(blocked.transpose(0, 2, 5, 1, 3, 4), shape[1])


def _groups_per_tile(n: int, c: int, c0: int, groups: int) -> int:
    filters = n // groups
    return min(groups, math.lcm(math.lcm(c, c0) // c, math.lcm(filters, 16) // filters))


def _fractal_z_shape(shape: Shape, c0: int, groups: int) -> Shape:
    n, c, h, w = _nchw(shape)
    if groups <= 1:
        return _blocks(c, c0) * h * w, _blocks(n, 16), 16, c0
    if n % groups:
        raise ValueError("the groups do not divide the filters")
    merged = _groups_per_tile(n, c, c0, groups)
    rows = _blocks(groups, merged) * _blocks(merged * c, c0) * h * w
    return rows, _blocks(merged * n // groups, 16), 16, c0


def _from_fractal_z(blocked: NDArray[Any], shape: Shape, groups: int) -> NDArray[Any]:
    n, c, h, w = _nchw(shape)
    c0, padded_n, groups = blocked.shape[-1], blocked.shape[1] * 16, max(groups, 1)
    merged, filters = _groups_per_tile(n, c, c0, groups), n // groups
    tiles = blocked.reshape(_blocks(groups, merged), -1, h, w, padded_n, c0)
    parts = []
    for tile, first_group in zip(tiles, range(0, groups, merged), strict=True):
        # The groups of one tile lie along the diagonal of its filters-by-channels matrix.
        dense = _join_channels(tile.transpose(3, 0, 4, 1, 2), merged * c)
        for at in range(min(merged, groups - first_group)):
            parts.append(dense[at * filters : (at + 1) * filters, at * c : (at + 1) * c])
    return parts[0] if groups == 1 else np.concatenate(parts)


def _fractal_nz_shape(shape: Shape, c0: int, groups: int) -> Shape:
    *batch, m, k = (1, 1, *shape)[-max(len(shape), 2) :]
    return *batch, _blocks(k, c0), _blocks(m, 16), 16, c0


def _from_fractal_nz(blocked: NDArray[Any], shape: Shape, groups: int) -> NDArray[Any]:
    m, k = (1, 1, *shape)[-2:]
    k1, m1, _, c0 = blocked.shape[-4:]
    rows = blocked.reshape(-1, k1, m1 * 16, c0)[:, :, :m].transpose(0, 2, 1, 3)
    return rows.reshape(-1, m, k1 * c0)[:, :, :k]


_DeviceShape = Callable[[Shape, int, int], Shape]
_Unpack = Callable[[NDArray[Any], Shape, int], NDArray[Any]]
_BLOCKED: dict[str, tuple[_DeviceShape, _Unpack]] = {
    "NC1HWC0": (_nc1hwc0_shape, _from_nc1hwc0),
    "NDC1HWC0": (_ndc1hwc0_shape, _from_ndc1hwc0),
    "FRACTAL_Z": (_fractal_z_shape, _from_fractal_z),
    **{name: (_fractal_nz_shape, _from_fractal_nz) for name in FORMAT_CODES if "L_NZ" in name},
}
