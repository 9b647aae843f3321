"""A library's own lines, under the user's line that called it."""

import re

import numpy as np
import pytest

import gpudebug


def memory_finding(rec):
    return next(rec.findings.query("kind == 'memory'").itertuples())


def test_the_line_inside_the_library_is_shown_and_survives_saving(tmp_path):
    metrics = pytest.importorskip("sklearn.metrics")
    points, labels = np.random.default_rng(0).random((1000, 4)), np.arange(1000) % 3
    with gpudebug.record(save=tmp_path / "run.gpudebug") as rec:
        metrics.silhouette_score(points, labels)
    for each in (rec, gpudebug.load(tmp_path / "run.gpudebug")):
        rows = (
            r"silhouette_score\(points, labels\)\n +7.6 MiB +0 B +in sklearn: \w+.py line \d+ +\S"
        )
        assert re.search(rows, each.report())
        assert re.search(r"from sklearn: pairwise.py line \d+ +distances = ", each.report())


def test_the_headline_names_the_line_that_holds_most():
    with gpudebug.record() as rec:
        arrays = [np.ones(1 << 20)]
        arrays.append(np.ones(1 << 17))
    by_line = rec.by_line()
    assert memory_finding(rec).lineno == by_line["lineno"].min()
    assert "in numpy:" not in rec.report()  # the one line inside np.ones is no news
