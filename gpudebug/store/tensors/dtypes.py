"""Element types: their names in our tables, and their codes in DumpData."""

import ast
import importlib
import re
import sys
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import DTypeLike

# Quantised integers (18 to 22) and resources (23) are stored as the plain type given here.
DECODED = {
    1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int16", 6: "uint16", 7: "int32",
    8: "int64", 9: "uint32", 10: "uint64", 11: "bool", 12: "float64", 16: "complex64",
    17: "complex128", 18: "int8", 19: "int16", 20: "int32", 21: "uint8", 22: "uint16", 23: "int64",
    27: "bfloat16", 34: "float8_e5m2", 35: "float8_e4m3fn", 36: "float8_e8m0fnu",
}  # fmt: skip
UNDECODED = {
    0: "UNDEFINED", 13: "STRING", 14: "DUAL_SUB_INT8", 15: "DUAL_SUB_UINT8", 24: "STRING_REF",
    25: "DUAL", 26: "VARIANT", 28: "INT4", 29: "UINT1", 30: "INT2", 31: "UINT2", 32: "COMPLEX32",
    33: "HIFLOAT8", 37: "FLOAT6_E3M2", 38: "FLOAT6_E2M3", 39: "FLOAT4_E2M1", 40: "FLOAT4_E1M2",
    41: "HIFLOAT4", 42: "HIFLOAT4_SCALE",
}  # fmt: skip
# Importing ml_dtypes adds its types to NumPy's tables, which the user's code can see. So that
# waits until one of them is named.
_ML_DTYPE = re.compile(r"bfloat16|bcomplex32|complex32|float[468]_|u?int[124]\b")
CODES = {name: code for code, name in reversed(DECODED.items())}


@lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """`float32`; or, where a plain name would lose something, `>f4`, `<U8` or a list of fields."""
    if dtype.names:
        return repr(npy_format.dtype_to_descr(dtype))
    return str(dtype)


@lru_cache(maxsize=256)
def parse_dtype(name: str) -> np.dtype[Any]:
    """Raises ValueError for an unknown name, and for objects, whose bytes would be pointers."""
    _make_known(name)
    try:
        descr: Any = ast.literal_eval(name) if name.startswith("[") else name
        dtype = npy_format.descr_to_dtype(descr)
    except (TypeError, SyntaxError):
        raise ValueError(f"{name!r} is no known dtype") from None
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which only pickle can read")
    return dtype


def as_dtype(described: DTypeLike) -> np.dtype[Any]:
    """`numpy.dtype`, for the names of ml_dtypes' types too."""
    if isinstance(described, str):
        _make_known(described)
    return np.dtype(described)


def _make_known(name: str) -> None:
    if _ML_DTYPE.search(name):
        importlib.import_module("ml_dtypes")


def float_limits(name: str) -> "np.finfo[Any]":
    """`numpy.finfo`, for ml_dtypes' types too. Raises ValueError for other kinds of dtype."""
    dtype = parse_dtype(name).newbyteorder("=")
    finfo: Any = sys.modules.get("ml_dtypes", np).finfo
    return finfo(dtype)  # type: ignore[no-any-return]
