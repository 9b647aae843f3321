"""What a release saved opens, whole, for good."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import gpudebug
from gpudebug.store import archive
from tests.support.findings import kinds

FOLDER = Path(__file__).parents[1] / "fixtures/recordings"


def test_every_format_version_has_its_file():
    versions = range(1, archive.FORMAT_VERSION + 1)
    assert all((FOLDER / f"version_{version}.gpudebug").exists() for version in versions)


def test_version_1(tmp_path):
    rec = gpudebug.load(FOLDER / "version_1.gpudebug")
    counts = ["device", "start_bytes", "peak_bytes", "end_bytes", "failures", "reserved_bytes"]
    assert rec.summary()[counts].iloc[0].tolist() == ["cuda:0", 4096, 1052672, 1 << 20, 1, 1 << 20]
    assert rec.by_line().iloc[0][["filename", "lineno", "source"]].tolist() == [
        *("In[3]", 2, 'kept = cp.empty(1 << 20, "u1")')
    ]
    assert "larger than the device (1.0 GiB)" in rec.report()
    assert rec.vitals.query("attr == 'loss'")["value"].tolist() == [0.25]
    assert rec.logs.iloc[0][["submodule", "message"]].tolist() == ["KERNEL", "about to overflow"]
    assert len(rec.calls) == 6 and "np.exp(weights)" in rec.calls["code"][1]
    first = rec.first_nonfinite()
    assert (first.op, first.first_index) == ("exp", (2,))
    np.testing.assert_array_equal(rec.tensor(first.name - 1), [1, 2, 1000])
    assert rec.export_replay(tmp_path / "nan.py", reduce="nan").verdict.reproduced


def test_the_demo_as_recorded_on_a_real_gpu():
    rec = gpudebug.load(FOLDER / "demo_on_h200.gpudebug")
    counts = ["peak_bytes", "end_bytes", "allocations", "reserved_bytes", "unattributed_bytes"]
    assert rec.summary()[counts].iloc[0].tolist() == [328643584, 76800000, 115, 381444608, 0]
    assert rec.report().startswith("Memory grows with every pass of a loop: line 26")
    assert "cuda:0" in set(rec.vitals["name"])


def test_version_2():
    rec = gpudebug.load(FOLDER / "version_2.gpudebug")
    loop = rec.by_line().query("lineno == 8")
    assert loop[["allocations", "total_bytes"]].values.tolist() == [[4000, 400_000]]
    assert len(rec.events) < 8000 and {"folded", "out_of_memory", "nan"} <= kinds(rec)
    assert rec.summary()["peak_bytes"].iloc[0] == 1052672


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_has_the_lowest_version_that_fits_it(version, tmp_path):
    saved = gpudebug.load(FOLDER / f"version_{version}.gpudebug").save(tmp_path / "again.gpudebug")
    with zipfile.ZipFile(saved) as members:
        assert json.loads(members.read("gpudebug.json"))["version"] == version
