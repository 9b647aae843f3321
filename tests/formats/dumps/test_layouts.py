import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpudebug import DumpDataBuilder
from tests.support.dumps import container, pack, tensor

small, wide = st.integers(1, 3), st.integers(1, 40)
c0s = st.sampled_from([8, 16, 32])


def counting(*shape):
    return np.arange(100, 100 + np.prod(shape), dtype=np.int32).reshape(shape)


def read(packed, layout, **fields):
    data = container(outputs=[tensor(packed, layout, **fields)])
    return DumpDataBuilder().add(data, last=True).tensors[0]


def assert_comes_back(logical, layout, c0, groups=1):
    packed = pack(logical, layout, c0, groups)
    found = read(packed, layout, logical=logical.shape, groups=groups)
    assert found.note == ""
    assert_array_equal(found.array, logical, strict=True)
    assert_array_equal(found.raw, packed, strict=True)


@given(small, wide, small, small, small, c0s)
def test_channel_blocks(n, c, d, h, w, c0):
    assert_comes_back(counting(n, c, h, w), "NC1HWC0", c0)
    assert_comes_back(counting(n, c, d, h, w), "NDC1HWC0", c0)


@given(wide, wide, small, small, c0s)
def test_fractal_z(n, c, h, w, c0):
    assert_comes_back(counting(n, c, h, w), "FRACTAL_Z", c0)


@given(st.integers(2, 40), st.integers(1, 18), st.integers(1, 18), small, c0s)
def test_grouped_fractal_z(groups, filters, c, w, c0):
    assert_comes_back(counting(groups * filters, c, 2, w), "FRACTAL_Z", c0, groups)


@given(st.lists(small, max_size=2), wide, wide, c0s)
def test_fractal_nz(batch, m, k, c0):
    assert_comes_back(counting(*batch, m, k), "FRACTAL_NZ", c0)


def test_lower_ranks():
    vector = counting(20)
    assert_array_equal(
        read(pack(vector[None], "FRACTAL_NZ"), "FRACTAL_NZ", logical=(20,)).array, vector
    )
    untouched = read(counting(32), "FRACTAL_NZ", logical=(32,))
    assert (untouched.note, untouched.array.shape) == ("", (32,))
    bias = pack(vector.reshape(1, 20, 1, 1), "NC1HWC0")
    assert_array_equal(read(bias, "NC1HWC0", logical=(20,)).array, vector, strict=True)


def test_other_logical_axis_orders():
    nchw = counting(2, 19, 4, 5)
    nhwc, hwcn = nchw.transpose(0, 2, 3, 1), nchw.transpose(2, 3, 1, 0)
    assert_array_equal(read(pack(nchw, "NC1HWC0"), "NC1HWC0", logical=nhwc.shape).array, nhwc)
    found = read(pack(nchw, "FRACTAL_Z"), "FRACTAL_Z", logical=hwcn.shape, original="HWCN")
    assert_array_equal(found.array, hwcn)

    cube = counting(1, 3, 3, 3)  # fits either order, so the header decides
    found = read(pack(cube, "NC1HWC0"), "NC1HWC0", logical=cube.shape, original="NHWC")
    assert_array_equal(found.array, cube.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    "layout, logical, note",
    [
        ("FRACTAL_ZZ", (2, 3, 4, 5), "layout FRACTAL_ZZ is unknown"),
        (200, (2, 3, 4, 5), "layout format 200 is unknown"),
        ("NC1HWC0", (), "does not give the logical shape"),
        ("NC1HWC0", (2**64 - 1, 3, 4, 5), "does not give the logical shape"),
        ("NC1HWC0", (2, 33, 4, 5), "logical shape (2, 33, 4, 5) does not give"),
        ("NDC1HWC0", (2, 3), "does not give"),
    ],
)
def test_what_cannot_be_undone_comes_back_raw_and_says_why(layout, logical, note):
    packed = counting(2, 1, 4, 5, 16)
    found = read(packed, layout, logical=logical)
    assert found.note.startswith("raw") and note in found.note
    assert_array_equal(found.array, packed, strict=True)
