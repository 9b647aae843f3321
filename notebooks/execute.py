"""Runs the notebooks and saves their output, with pictures in place of widgets."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
WIDGET = "application/vnd.jupyter.widget-view+json"
# The folders that warnings and tracebacks name say nothing to a reader.
LOCAL_FOLDERS = re.compile(r"/[\w./-]*/(site-packages|ipykernel_\d+|tmp\w{8})/")


def execute(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": path.parent}}
    options = {"timeout": 300, "record_timing": False, "store_widget_state": False}
    NotebookClient(notebook, resources=resources, **options).execute(env=_environment(path))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _outlasts_the_kernel(output)]
    return notebook


def _environment(path: Path) -> dict[str, str]:
    """With no GPU, the notebook that needs one runs on the tests' stand-in."""
    if path.stem != "check-gpu" or shutil.which("nvidia-smi"):
        return dict(os.environ)
    stand_in = runpy.run_path(str(FOLDER.parent / "tests/support/running_kernels/__init__.py"))
    return {**os.environ, **stand_in["environment"]()}


def _outlasts_the_kernel(output: nbformat.NotebookNode) -> bool:
    return "data" not in output or (any(output.data.values()) and WIDGET not in output.data)


if __name__ == "__main__":
    for path in list(map(Path, sys.argv[1:])) or sorted(FOLDER.glob("*.ipynb")):
        path.write_text(LOCAL_FOLDERS.sub(".../", nbformat.writes(execute(path))) + "\n")
        print(f"Saved {path.name}")
