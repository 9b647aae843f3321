import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpudebug.analysis.tensors import pictures
from gpudebug.analysis.tensors.pictures import Plane


def slow_heat_map(plane):
    rows, columns = pictures.cell_shape(plane)
    magnitudes = np.abs(plane.astype(np.complex128))
    padding = (0, -len(plane) % rows), (0, -plane.shape[1] % columns)
    padded = np.pad(magnitudes, padding)
    return padded.reshape(len(padded) // rows, rows, -1, columns).max(axis=(1, 3))


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", ml_dtypes.bfloat16, "c8", "i1"])
@pytest.mark.parametrize("shape", [(3, 5), (301, 1003), (150_001, 3), (1, 70_001)])
def test_a_heat_map_loses_no_outlier_or_nonfinite_value(dtype, shape):
    plane = np.random.default_rng(0).uniform(-50, 50, shape).astype(dtype)
    odd = -128 if dtype == "i1" else np.nan
    spot = (shape[0] // 2, shape[1] - 2)
    plane[0, 0], plane[spot] = -100 if dtype == "i1" else -np.inf, odd
    for view, (row, column) in ((plane, spot), (plane.T, spot[::-1])):
        cells = pictures.heat_map(view)
        assert_array_equal(np.abs(cells), slow_heat_map(view))
        assert cells[0, 0] < 0 or dtype == "c8"
        assert np.all(np.less_equal(cells.shape, pictures.MAX_CELLS))
        rows, columns = pictures.cell_shape(view)
        assert pictures.extreme_in_cell(view, row // rows, column // columns) == (row, column)


def test_planes_and_windows():
    array = np.arange(2 * 30 * 4 * 5).reshape(2, 30, 4, 5)
    assert_array_equal(Plane.through((1, 2, 0, 0)).of(array), array[1, 2])
    plane = Plane(3, 1, (1, 0, 2, 0)).moved_to(4, 29)
    assert_array_equal(plane.of(array), array[1, :, 2].T)
    assert plane.index == (1, 29, 2, 4)
    window = pictures.window(plane.of(array), *plane.point)
    assert (window.shape, window.loc[4, 29]) == ((5, 8), array[plane.index])
    assert Plane.through((3,)).of(array[0, 0, 0]).shape == (1, 5)
    assert Plane.through(()).of(np.array(1)).shape == (1, 1)


def test_histograms():
    values = np.array([0, 0, 1, 48, np.nan, np.inf])
    assert pictures.histogram(values, 0, 48).tolist() == [2, 1, *[0] * 45, 1]
    assert pictures.histogram(np.ones(3), 1, 1).tolist() == [3]
    assert pictures.histogram(np.array([-1e308, 1e308]), -1e308, 1e308)[[0, -1]].tolist() == [1, 1]
    sampled = pictures.histogram(np.arange(2_000_000, dtype=np.float32), 0, 2e6)
    assert sampled.sum() == pictures.HISTOGRAM_SAMPLE and sampled.min() > 0.6 * sampled.max()


def test_magnitudes_keep_each_stretchs_peak_and_first_nan():
    counts = pd.array([0] * 1000, "Int64")
    columns = dict.fromkeys(["nan_count", "posinf_count", "neginf_count"], counts)
    rows = pd.DataFrame({"min": -1.0, "max": 0.5, "note": "", **columns}, range(0, 2000, 2))
    rows.loc[10, "min"], rows.loc[[1500, 1502], "nan_count"] = -9, 1
    rows.loc[700, ["max", "nan_count", "note"]] = 1e30, 5, "uninitialised"
    points = pictures.magnitudes(rows, 4)
    assert points["high"].tolist() == [9, 1, 1, 1]
    assert points["label"].tolist() == [10, 500, 1000, 1500]
    assert points["nonfinite"].tolist() == [False, False, False, True]
    assert pictures.magnitudes(rows.iloc[:0], 4).empty
