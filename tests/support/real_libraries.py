"""What the tests of real libraries run before their code. Importing it skips them, if need be."""

import importlib.util

import pytest

from tests.support import cuda_on_host

if importlib.util.find_spec("cupy"):
    cuda_on_host.install_unless_real()  # before dask.array, and so xarray, imports CuPy
pytest.importorskip("dask.array")
pytest.importorskip("xarray")
pytest.importorskip("skimage")
pytest.importorskip("sklearn")

DATA = """
import pandas as pd, xarray as xr, scipy.sparse as sp
s = pd.Series([1.0, 0.0, 2.0, 7.0], index=list("abcd"))
df = pd.DataFrame({"a": [1.0, 0.0], "n": [1, 0], "b": [3.0, 5.0], "key": ["x", "y"]})
days = pd.date_range("2020-01-01", periods=2)
sst = xr.DataArray([[3.0, 4], [5, -1]], coords={"time": days, "lat": [10.0, 20.5]})
A = sp.csr_array(np.array([[0, 1.0], [1e308, 0]]))
"""
SCIPY = "from scipy import stats, interpolate, optimize\nw = np.arange(3.0)"
METRIC = "from skimage.metrics import normalized_root_mse as error; zeros = np.zeros(4)"
MIXED = """
import pandas as pd, xarray as xr, dask.array as da
from scipy import optimize
x, m = np.array([-1.0, 0, 1, 4]), np.array([np.nan, 1, 2, 3])
s, lazy = pd.Series([1.0, 0, 2, 4]), da.from_array(x, chunks=2)
class Mine(pd.Series): pass
"""
OWN_CLASSES = """
import pandas as pd
from sklearn.decomposition import PCA
class Column(pd.Series): pass
class Reducer(PCA): pass
df = pd.DataFrame({'g': list('aab'), 'h': list('abc'), 'w': [1.0, 2, 4]})
"""
