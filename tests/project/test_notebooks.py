import os
import runpy
import sys
from pathlib import Path

import nbformat
import pytest

pytestmark = pytest.mark.examples
FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.fixture(params=["NumPy", pytest.param("CuPy", marks=pytest.mark.cupy)])
def library(request, monkeypatch):
    """The one that a notebook finds it can use."""
    if request.param == "CuPy":
        request.getfixturevalue("cp")
        request.getfixturevalue("computing")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return request.param


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_was_saved_with_its_pictures(path, library, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    if path.stem == "training":
        pytest.importorskip("torch")
        if library == "CuPy":
            pytest.skip("it uses PyTorch only")
        library = "PyTorch"
    if path.stem == "check-gpu" and library == "NumPy":
        pytest.skip("it uses CuPy only")
    saved, fresh = nbformat.read(path, 4), runpy.run_path(FOLDER / "execute.py")["execute"](path)
    assert outputs(fresh)[0].text.startswith(f"Using {library}")
    for notebook in (saved, fresh):
        assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
        assert "fault in gpudebug" not in str(notebook) and "gpudebug could not" not in str(
            notebook
        )
        for cell in notebook.cells:
            failed = any(output.output_type == "error" for output in cell.get("outputs", []))
            assert failed == ("raises-exception" in cell.metadata.get("tags", []))


@pytest.mark.parametrize("name", ["tour", "held-by-the-notebook"])
def test_a_second_run_all(name, new_kernel, tmp_path):
    kernel = new_kernel(env={"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)})
    cells = [c for c in nbformat.read(FOLDER / f"{name}.ipynb", 4).cells if c.cell_type == "code"]
    for cell in cells * 2:
        failed = kernel.run(cell.source).error
        assert bool(failed) == ("raises-exception" in cell.metadata.get("tags", [])), failed
