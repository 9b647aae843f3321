"""Tests gpudebug as installed into clean environments: `python -m tests.matrix [NAME...]`.

It downloads packages, and needs each Python on the PATH.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis", "ipykernel", "pexpect", "nbclient"]
OLDEST = ["numpy==1.26.*", "pandas==2.1.*", "pyarrow==15.*", "matplotlib==3.8.*", "ipython==8.*"]
# Name -> Python, and what to install beside gpudebug.
ENVIRONMENTS = {
    "oldest": ("python3.11", [*OLDEST, "ipykernel==6.*", "cupy-cuda13x==13.6.*"]),
    "newest": ("python3.13", ["cupy-cuda13x"]),
}
TESTS = [
    "tests/capture",
    "tests/libraries",
    "tests/magics",
    "tests/store",
    "tests/project/test_docs.py",
]


def new_environment(python, folder):
    """Its variables, with a clone of the project's last commit as `folder/clone`."""
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return variables | {"PATH": f"{folder}/venv/bin{os.pathsep}{os.environ['PATH']}"}


def run_tests(name, folder):
    python, packages = ENVIRONMENTS[name]
    options = {"env": new_environment(python, folder), "cwd": folder / "clone", "check": True}
    subprocess.run(
        ["pip", "install", "-q", f"git+file://{ROOT}", *packages, *TEST_TOOLS], **options
    )
    shutil.rmtree(folder / "clone/gpudebug")  # so that the installed package is the one tested
    subprocess.run(["pytest", "-q", *TESTS], **options)


def run_binder_steps(folder):
    """What repo2docker does with binder/, and then the tour."""
    options = {"env": new_environment("python3", folder), "cwd": folder / "clone", "check": True}
    subprocess.run(["pip", "install", "-q", "-r", "binder/requirements.txt"], **options)
    subprocess.run(["binder/postBuild"], **options)
    shown = subprocess.check_output(["jupyter", "lab", "--show-config"], env=options["env"])
    assert b"/lab/tree/notebooks/tour.ipynb" in shown
    subprocess.run(["jupyter", "execute", "notebooks/tour.ipynb"], **options)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or [*ENVIRONMENTS, "binder"]:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"== {chosen}", flush=True)
            if chosen == "binder":
                run_binder_steps(Path(scratch))
            else:
                run_tests(chosen, Path(scratch))
