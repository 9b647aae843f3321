import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpudebug
from gpudebug.errors import StorageError, UsageError
from tests.support.dumps import STAMP, container, pack, tensor, write_iteration

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LARGE = np.arange(3 * 70_000).reshape(70_000, 3).T


@pytest.fixture
def rec(tmp_path):
    operators = [("Default/Add-op0", [X, 1], [X + 1]), ("Default/Add-op1", [LARGE], [X, X[:0]])]
    for step in (0, 1):
        folder = write_iteration(tmp_path / "dump", operators, step, rank=step)
    packed = tensor(pack(X, "FRACTAL_NZ"), "FRACTAL_NZ", logical=X.shape)
    (folder / f"Mul.m.1.2.{STAMP + 10**7}").write_bytes(container("m", [packed], [X > 2]))
    return gpudebug.load(tmp_path / "dump")


@pytest.mark.parametrize("name", ["out.npz", "out.npy", "out.dump"])
def test_an_export_loads_again_with_its_operators(rec, tmp_path, name):
    for _ in range(2):  # running a cell again is no error
        written = rec.export(tmp_path / name)
    assert len(written) == {"out.npz": 1, "out.npy": 14, "out.dump": 5}[name]
    again = gpudebug.load(tmp_path / name)
    columns = ["op", "io", "slot", "call_id", "dtype", "shape", "mean"]
    columns += ["step", "rank", "module"] * (name == "out.dump")
    pd.testing.assert_frame_equal(again.tensors[columns], rec.tensors[columns])
    for label in rec.tensors.index:
        assert_array_equal(again.tensor(label), rec.tensor(label), strict=True)


def test_numpy_reads_the_exports(rec, tmp_path):
    with np.load(rec.export(tmp_path / "out.npz")[0]) as archive:
        assert archive.files[:3] == ["00.Add.input.0", "01.Add.input.1", "02.Add.output.0"]
        assert_array_equal(archive["12.Mul.input.0"], X, strict=True)
    assert_array_equal(np.load(rec.export(tmp_path / "folder", "npy")[3]), LARGE, strict=True)


def test_bfloat16_is_widened_for_numpy_and_kept_in_dumpdata(tmp_path):
    np.save(tmp_path / "weights.npy", X.astype(ml_dtypes.bfloat16))
    rec = gpudebug.load(tmp_path / "weights.npy")
    assert rec.export(tmp_path / "one.npy") == [tmp_path / "one.npy"]
    assert_array_equal(np.load(tmp_path / "one.npy"), X, strict=True)
    with np.load(rec.export(tmp_path / "one.npz")[0]) as archive:
        assert_array_equal(archive["weights"], X, strict=True)
    data = rec.export(tmp_path / "one.dump")[0].read_bytes()
    dump = gpudebug.DumpDataBuilder().add(data, last=True)
    assert (dump.header.op_name, dump.header.output[0].data_type) == ("weights", 27)
    assert_array_equal(dump.outputs[0], X.astype(ml_dtypes.bfloat16), strict=True)


@pytest.mark.parametrize("format", ["npy", "dumpdata"])
def test_an_operators_name_is_no_path(tmp_path, format):
    for number, name in enumerate(["../../up", "é" * 300]):
        (tmp_path / f"{number}.dump").write_bytes(container(name, outputs=[X]))
    written = gpudebug.load(tmp_path).export(tmp_path / "out", format)
    assert len(written) == 2
    assert all(path.resolve().is_relative_to(tmp_path / "out") for path in written)


def test_refusals(rec, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(UsageError, match="needs a folder"):
        rec.export(tmp_path / "file", "npy")
    with pytest.raises(UsageError, match="already holds"):
        rec.export(tmp_path / "dump", "npy")
    with pytest.raises(StorageError, match="Cannot write"):
        rec.export(tmp_path / "no" / "folder", "dumpdata")
    with gpudebug.record() as empty:
        pass
    with pytest.raises(UsageError, match=r"no tensor values.*--keep-all"):
        empty.export(tmp_path / "out.npz")
