"""The package builds from its sdist, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.examples
ROOT = Path(__file__).parents[2]
NOT_SHIPPED = (".c", ".h", ".pyc", ".so")
# Optimising the C takes most of a build's time, and proves nothing here.
QUICK = {**os.environ, "GPUDEBUG_OPTIMIZE": "0"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=left_out)
    # With no option, `build` makes the sdist and then the wheel from it.
    command = [sys.executable, "-m", "build", "--no-isolation", "-o", folder, folder / "source"]
    built = subprocess.run(command, env=QUICK, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout[-3000:] + built.stderr[-3000:]
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_has_every_file_but_the_c_sources(wheel):
    shipped = set(zipfile.ZipFile(wheel).namelist())
    files = [path for path in (ROOT / "gpudebug").rglob("*") if path.is_file()]
    needed = {str(p.relative_to(ROOT)) for p in files if p.suffix not in NOT_SHIPPED}
    assert needed <= shipped
    assert sum(name.endswith(".so") for name in shipped) == len(list(ROOT.glob("gpudebug/**/_*.c")))


def test_it_runs_outside_the_checkout_and_captures_without_jupyter(wheel, tmp_path):
    site = tmp_path / "site-packages"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*pip, "--target", site, wheel], check=True)
    for absent in ("IPython", "ipywidgets", "anywidget", "cupy"):
        (site / f"{absent}.py").write_text("raise ModuleNotFoundError(__name__)")
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}

    def run(*command):
        return subprocess.check_output(command, stderr=subprocess.STDOUT, **options)

    assert str(site) in run(sys.executable, "-c", "import gpudebug; print(gpudebug.__file__)")
    assert "host (NumPy): peak" in run(site / "bin/gpudebug", "demo")
    assert "Wrote" in run(site / "bin/gpudebug", "report", "demo.gpudebug", "--html", "demo.html")
