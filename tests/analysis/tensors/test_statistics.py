import math
import os
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from gpudebug.analysis.tensors.statistics import host_statistics, is_numeric
from tests.support.statistics import LAYOUTS, assert_statistics, sample

DTYPES = [
    *[
        "?",
        "i1",
        "u1",
        "i2",
        "u2",
        "i4",
        "u4",
        "i8",
        "u8",
        "f2",
        "f4",
        "f8",
        "g",
        "c8",
        "c16",
        "G",
        ">f4",
        ">i2",
        ">c16",
        ">f2",
    ],
    *[ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4],
]


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(np.dtype(dtype)))
@pytest.mark.parametrize("spoiled", [False, True])
def test_every_dtype_and_layout_agrees_with_numpy(dtype, spoiled):
    array = sample(dtype, spoiled)
    for layout in LAYOUTS.values():
        assert_statistics(host_statistics(layout(array)), layout(array))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_sixteen_bit_code(dtype):
    array = np.arange(2**16, dtype=np.uint16).view(dtype)
    for part in array.reshape(64, -1):
        assert_statistics(host_statistics(part), part)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("f4", 3e38), ("f4", 1e-40), ("f8", 1e306), ("f8", 1e-300), ("c16", 1e200)],
        *[("c16", 1e-200), ("i8", -(2**63)), ("u8", 2**64 - 1), ("i8", 2**50), ("u4", 2**32 - 1)],
        *[("i2", -(2**15)), ("u2", 2**16 - 1), ("u1", 255), ("i1", -128)],
    ],
)
def test_extreme_values_neither_overflow_nor_vanish(dtype, value):
    array = np.full(20_001, value, dtype)
    exact = array[0].real.item()
    found = host_statistics(array)
    assert (found.min, found.max) == pytest.approx((exact, exact), rel=1e-15, abs=0)
    assert found.mean == pytest.approx(exact, rel=1e-6, abs=0)
    assert found.l2_norm == pytest.approx(abs(exact) * math.sqrt(20_001), rel=1e-6, abs=0)


def test_arrays_with_no_finite_value():
    for array in (np.empty((0, 3)), np.full(100, np.nan), np.full(100, -np.inf, "f4")):
        assert_statistics(host_statistics(array), array)


def test_unaligned_memory():
    array = np.zeros(8001, np.uint8)[1:].view(np.float64)
    array[:] = np.arange(1000)
    assert_statistics(host_statistics(array), array)


def test_a_strided_array_is_not_copied():
    array = np.ones((2000, 1000), np.float16)[:, ::2]
    host_statistics(array[:1])
    tracemalloc.start()
    host_statistics(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096


@pytest.mark.parametrize("dtype", ["U1", "S1", "O", "M8[s]", "m8[s]", "V1", "i4,f4"])
def test_other_dtypes_are_refused(dtype):
    assert not is_numeric(np.dtype(dtype))
    with pytest.raises(TypeError, match="has no statistics"):
        host_statistics(np.zeros(3, dtype))


def test_the_portable_loops_pass_the_same_tests():
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__]
    command += ["-k", "every or extreme or finite"]
    environment = os.environ | {
        "GPUDEBUG_TEST_PORTABLE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
