"""Writes dump files without the product's help: protobuf byte by byte, layouts by formula."""

import math

import numpy as np

DTYPES = {"float32": 1, "float16": 2, "int8": 3, "uint8": 4, "int32": 7, "int64": 8, "bool": 11}
DTYPES |= {"float64": 12, "bfloat16": 27, "float8_e5m2": 34, "float8_e4m3fn": 35}
FORMATS = {"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "HWCN": 16}
FORMATS |= {"FRACTAL_ZZ": 28, "FRACTAL_NZ": 29, "NDC1HWC0": 32}
STAMP = 1_700_000_000_000_000


def varint(number):
    groups = [(number >> shift) & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value) if value else b""
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def tensor(array, layout="ND", **overrides):
    """Overrides: `dtype` (a code), `shape`, `size`, `logical`, `groups`, `original` (a layout)."""
    return {
        "data": array.tobytes(),
        "dtype": DTYPES.get(array.dtype.name),
        "layout": layout,
        "shape": array.shape,
        "size": array.nbytes,
        "logical": (),
        "groups": 0,
        **overrides,
    }


def header(op_name="Default/Op-op1", inputs=(), outputs=(), extra=b"", inline=False):
    def dims(shape):
        return field(1, b"".join(map(varint, shape)))

    def entry(spec, first):
        encoded = field(1, spec["dtype"]) + field(2, FORMATS.get(spec["layout"], spec["layout"]))
        encoded += field(3, dims(spec["shape"]))
        if "original" in spec:
            encoded += field(4, field(4, FORMATS[spec["original"]]))
        encoded += field(first, spec["data"]) if inline else field(first + 1, spec["size"])
        return encoded + field(first + 2, dims(spec["logical"])) + field(first + 3, spec["groups"])

    encoded = field(1, "2.0") + field(2, STAMP)
    encoded += b"".join(field(3, entry(spec, 5)) for spec in _specs(outputs))
    encoded += b"".join(field(4, entry(spec, 4)) for spec in _specs(inputs))
    encoded += field(6, op_name) + extra
    return encoded if inline else len(encoded).to_bytes(8, "little") + encoded


def container(op_name="Default/Op-op1", inputs=(), outputs=(), extra=b""):
    payloads = [spec["data"] for spec in (*_specs(inputs), *_specs(outputs))]
    return header(op_name, inputs, outputs, extra) + b"".join(payloads)


def _specs(tensors):
    return [spec if isinstance(spec, dict) else tensor(spec) for spec in tensors]


def pack(array, layout, c0=16, groups=1):
    """Puts each element where the format's description says. Padding is 99, to show if it leaks."""
    index = np.indices(array.shape)
    if layout == "NC1HWC0":
        n, c, h, w = index
        place = n, c // c0, h, w, c % c0
    elif layout == "NDC1HWC0":
        n, c, d, h, w = index
        place = n, d, c // c0, h, w, c % c0
    elif layout == "FRACTAL_NZ":
        *batch, m, k = index
        place = *batch, k // c0, m // 16, m % 16, k % c0
    else:
        return _pack_fractal_z(array, c0, groups)
    shape = [int(axis.max()) + 1 for axis in place]
    shape[-1] = c0
    if layout == "FRACTAL_NZ":
        shape[-2] = 16
    packed = np.full(shape, 99, array.dtype)
    packed[place] = array
    return packed


def _pack_fractal_z(array, c0, groups):
    filters, channels, height, width = array.shape
    per_group = filters // groups
    fill = math.lcm(math.lcm(channels, c0) // channels, math.lcm(per_group, 16) // per_group)
    merged = min(groups, fill)
    c1 = math.ceil(merged * channels / c0)
    n, c, h, w = np.indices(array.shape)
    group = n // per_group
    c, n = group % merged * channels + c, group % merged * per_group + n % per_group
    rows = math.ceil(groups / merged) * c1 * height * width
    packed = np.full((rows, math.ceil(merged * per_group / 16), 16, c0), 99, array.dtype)
    packed[((group // merged * c1 + c // c0) * height + h) * width + w, n // 16, n % 16, c % c0] = (
        array
    )
    return packed


def write_iteration(root, operators, step=0, rank=0, start=0):
    """MindSpore's files for `operators`: (full name, inputs, outputs), stamped in this order."""
    folder = root / f"rank_{rank}" / "Net" / "0" / str(step)
    folder.mkdir(parents=True, exist_ok=True)
    stamp = STAMP + step * 10**6 + start
    for name, inputs, outputs in operators:
        kind = name.rpartition("/")[2].partition("-")[0]
        for io, arrays in (("input", inputs), ("output", outputs)):
            for slot, array in enumerate(map(np.asarray, arrays)):
                stamp += 10
                start_of_name = f"{kind}.{name.replace('/', '_')}.0.0.{stamp}"
                dtype = array.dtype.name.capitalize()
                np.save(folder / f"{start_of_name}.{io}.{slot}.DefaultFormat.{dtype}.npy", array)
    return folder
