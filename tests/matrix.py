"""Tests gpudebug as installed into clean environments: `python -m tests.matrix [NAME...]`.

It downloads packages, and needs each Python on the PATH. The tests of a library that an
environment lacks are skipped. The names are those of ENVIRONMENTS, and `binder`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis", "ipykernel", "pexpect", "nbclient"]
TEST_TOOLS += [
    "cloudpickle",
    "dask",
    "nbconvert",
    "scipy",
    "xarray",
    "scikit-image",
    "scikit-learn",
]

# What depends most on the interpreter.
CORE_TESTS = [
    "tests/analysis/tensors",
    "tests/capture",
    "tests/heap",
    "tests/libraries",
    "tests/magics",
    "tests/native",
    "tests/replay",
    "tests/store",
    "tests/project/test_docs.py::test_examples_run",
]

OLDEST = """
    cupy-cuda13x==13.6.* ipykernel==6.* ipython==8.* matplotlib==3.8.* ml_dtypes==0.5.*
    numpy==1.26.* pandas==2.1.* pyarrow==15.*
"""
# The versions on Colab's GPU runtime in August 2026, of what gpudebug and its kernel import.
# They are listed in pip-freeze.gpu.txt of the repository googlecolab/backend-info.
COLAB = """
    anywidget==0.9.21 cloudpickle==3.1.2 cuda-bindings==12.9.7 cupy-cuda12x==14.0.1 decorator==4.4.2
    ipykernel==6.17.1 ipython==7.34.0 ipywidgets==7.7.1 jupyter_client==7.4.9 jupyter_core==5.9.1
    jupyterlab_widgets==3.0.16 matplotlib==3.10.0 ml_dtypes==0.6.0 nbformat==5.11.1 numpy==2.1.3
    nvidia-ml-py==13.610.43 pandas==2.2.3 pillow==11.3.0 platformdirs==4.11.3 protobuf==5.29.6
    psutil==5.9.5 pyarrow==18.1.0 pygments==2.21.0 pyzmq==26.2.1 rmm-cu12==26.2.0 scipy==1.16.3
    tornado==6.5.7 tqdm==4.67.3 traitlets==5.7.1 widgetsnbextension==3.6.10 wrapt==2.3.0
    xxhash==4.0.1
"""


class Environment(NamedTuple):
    python: str
    packages: str  # there before gpudebug, whose install must leave them as they are
    tests: list[str] = CORE_TESTS


ENVIRONMENTS = {
    "3.11": Environment("python3.11", OLDEST),
    "3.12": Environment("python3.12", "cupy-cuda13x jax"),
    "3.13": Environment("python3.13", "cupy-cuda13x jax"),
    "3.14": Environment("python3.14", "cupy-cuda13x jax"),
    "3.14t": Environment("python3.14t", "", ["tests/test_gil.py"]),
    "colab": Environment(
        "python3.13",
        COLAB,
        [
            "tests/capture/test_own_warnings.py",
            "tests/libraries",
            "tests/magics",
            "tests/widgets",
            "tests/project/test_docs.py::test_examples_run",
        ],
    ),
    "rapids-26.2": Environment(
        "python3.12",
        "cudf-cu12==26.2.* rmm-cu12==26.2.*",
        ["tests/libraries/rmm", "tests/store/test_plain_pandas.py"],
    ),
}


def new_environment(python, folder):
    """Its variables, with a clone of the project's last commit as `folder/clone`."""
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    dropped = {"PYTHONPATH", "PYTHONDONTWRITEBYTECODE"}
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    return variables | {"PATH": f"{folder}/venv/bin{os.pathsep}{os.environ['PATH']}"}


def run_tests(name, folder):
    python, packages, tests = ENVIRONMENTS[name]
    options = {"env": new_environment(python, folder), "cwd": folder / "clone", "check": True}

    def install(*requirements):
        """Returns all that is installed after it."""
        subprocess.run(["pip", "install", "-q", "--no-compile", *requirements], **options)
        listing = subprocess.run(["pip", "freeze"], stdout=subprocess.PIPE, text=True, **options)
        return set(listing.stdout.splitlines())

    before = install(*packages.split(), *TEST_TOOLS)
    replaced = before - install(f"git+file://{folder}/clone")
    assert not replaced, f"Installing gpudebug replaced {', '.join(sorted(replaced))}."
    shutil.rmtree(folder / "clone/gpudebug")  # so that the installed package is the one tested
    subprocess.run(["pytest", "-q", "--ignore=tests/widgets/browser", *tests], **options)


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
    pythons = {name: each.python for name, each in ENVIRONMENTS.items()} | {"binder": "python3"}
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
        print(f"== {name}", flush=True)
        folder = Path(tempfile.mkdtemp(prefix=f"gpudebug-{name}-"))
        try:
            if name == "binder":
                run_binder_steps(folder)
            else:
                run_tests(name, folder)
        except (subprocess.CalledProcessError, AssertionError) as error:
            print(f"{error}\nThe environment is kept in {folder}.", flush=True)
            failed.append(name)
        else:
            shutil.rmtree(folder)
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
