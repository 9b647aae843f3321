import sys

import pytest

LAB = """
import numpy as np
kept = []
class Model:
    def __call__(self, x):
        return np.sqrt(x - 2)
def leak():
    for _ in range(40):
        kept.append(np.ones(100_000))

class Table:
    def __init__(self, x, strict=False):
        score = x.sum() / x.sum()
        self.cells = [["score", f"{score:8.3f}"]]
        if strict:
            raise ValueError("no fit")
"""


@pytest.fixture
def lab(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages" / "labkit"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text("from labkit.core import Model, Table, leak")
    (folder / "core.py").write_text(LAB)
    monkeypatch.syspath_prepend(folder.parent)
    yield folder
    for name in ("labkit", "labkit.core"):
        sys.modules.pop(name, None)
