"""Tests gpudebug as installed into clean environments: `python -m tests.matrix [NAME...]`.

It downloads packages, and needs each Python on the PATH. PyTorch, RMM and Dask are not installed,
so their tests are skipped. The names are those of ENVIRONMENTS, and `binder`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis", "ipykernel", "pexpect", "nbclient"]
TEST_TOOLS += ["cloudpickle", "scipy"]
OLDEST = ["numpy==1.26.*", "pandas==2.1.*", "pyarrow==15.*", "matplotlib==3.8.*", "ipython==8.*"]
# Name -> Python, and what to install beside gpudebug. The oldest Python gets the oldest libraries.
ENVIRONMENTS = {
    "3.11": ("python3.11", [*OLDEST, "ipykernel==6.*", "cupy-cuda13x==13.6.*"]),
    "3.12": ("python3.12", ["cupy-cuda13x"]),
    "3.13": ("python3.13", ["cupy-cuda13x"]),
    "3.14": ("python3.14", ["cupy-cuda13x"]),
}
TESTS = [
    "tests/analysis/tensors",
    "tests/capture",
    "tests/heap",
    "tests/libraries",
    "tests/magics",
    "tests/native",
    "tests/replay",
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


def can_run(python):
    """Tries it, since a version manager leaves names on the PATH that lead nowhere."""
    return (
        shutil.which(python) and not subprocess.run([python, "-V"], capture_output=True).returncode
    )


def main(names):
    pythons = {name: python for name, (python, _) in ENVIRONMENTS.items()} | {"binder": "python3"}
    names = names or list(pythons)
    if unknown := [name for name in names if name not in pythons]:
        return f"Unknown environment: {', '.join(unknown)}. Choose from {', '.join(pythons)}."
    if missing := [name for name in names if not can_run(pythons[name])]:
        return (
            f"Not on the PATH: {', '.join(pythons[name] for name in missing)}. Install what is "
            'missing, or name the environments to test, as in: make test-matrix ARGS="3.11 binder"'
        )
    failed = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"== {name}", flush=True)
            try:
                if name == "binder":
                    run_binder_steps(Path(scratch))
                else:
                    run_tests(name, Path(scratch))
            except subprocess.CalledProcessError as error:
                print(error, flush=True)
                failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
