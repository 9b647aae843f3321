"""What a release saved opens, whole, for good."""

from pathlib import Path

import numpy as np

import gpudebug
from gpudebug.store import archive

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
