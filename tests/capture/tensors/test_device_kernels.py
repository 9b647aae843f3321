"""statistics.cu: on a real GPU as it is, and elsewhere compiled for the host."""

import math

import ml_dtypes
import numpy as np
import pytest

from gpudebug.capture.tensors.kernels import DeviceArray
from gpudebug.capture.tensors.workspace import DeviceValues, Workspace
from gpudebug.libraries.cupy.driver import CupyDriver
from gpudebug.libraries.torch.driver import TorchDriver
from tests.support.statistics import LAYOUTS, assert_statistics, sample

DTYPES = [
    *["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"],
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e5m2,
]


@pytest.fixture
def upload(cp, computing, request):
    """Puts an array on the device, and gives the values of a view of it."""
    workspace, held = Workspace(getattr(request, "param", CupyDriver)(0)), []
    with workspace.driver.selected():
        workspace.open()

    def upload(array, view=None):
        view = array if view is None else view
        held.append(cp.asarray(array.reshape(-1).view(np.uint8)))
        address = held[-1].data.ptr + view.ctypes.data - array.ctypes.data
        return DeviceValues(workspace, DeviceArray(address, view.dtype, view.shape, view.strides))

    yield upload
    with workspace.driver.selected():
        workspace.close()


def check_layouts(upload, dtype):
    for array in (sample(dtype, spoiled=False), sample(dtype, spoiled=True)):
        for view in (layout(array) for layout in LAYOUTS.values()):
            values = upload(array, view)
            assert_statistics(values.statistics(), view)
            assert b"".join(chunk.tobytes() for chunk in values.chunks()) == view.tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_every_dtype_and_layout_agrees_with_numpy(upload, dtype):
    check_layouts(upload, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("upload", [TorchDriver], indirect=True)
def test_the_same_through_the_driver_api(upload):
    pytest.importorskip("torch")
    check_layouts(upload, "f4")


@pytest.mark.parametrize(("dtype", "value"), [("f4", 3e38), ("f8", 1e306), ("f8", -1e-300)])
def test_extreme_values_neither_overflow_nor_vanish(upload, dtype, value):
    found = upload(np.full(10_001, value, dtype)).statistics()
    expected = (value, value, value, abs(value) * math.sqrt(10_001))
    assert found[:4] == pytest.approx(expected, rel=1e-6, abs=0)


def test_a_broadcast_array_of_nan(upload):
    array = np.full(7, np.nan, "f4")
    view = np.broadcast_to(array, (50, 7))
    assert_statistics(upload(array, view).statistics(), view)


def test_values_come_back_in_several_chunks(upload):
    array = np.arange(600_000, dtype="f4").reshape(1000, 600)
    values = upload(array, array.T)
    chunks = [chunk.copy() for chunk in values.chunks()]
    assert len(chunks) == 3
    np.testing.assert_array_equal(np.concatenate(chunks), array.T.ravel())
    assert values.at(1001) == array.T[1, 1]


@pytest.mark.gpu
def test_more_than_four_billion_elements(cp, upload):
    if cp.cuda.runtime.memGetInfo()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    array = cp.ones(2**32 + 5, "f2")
    array[-2] = np.nan
    located = DeviceArray(array.data.ptr, array.dtype, array.shape, array.strides)
    found = DeviceValues(upload(np.ones(1)).workspace, located).statistics()
    assert (found.nan_count, found.first_nan, found.mean) == (1, 2**32 + 3, 1)
