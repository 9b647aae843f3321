"""`gpudebug doctor`: its trials, and the fixes that it gives."""

import subprocess
from importlib.util import find_spec

import pytest

from gpudebug import cli, libraries
from gpudebug.cli import doctor
from gpudebug.heap import nvml


@pytest.mark.parametrize(
    ("setup", "about_gpu", "about_cupy"),
    [
        (
            "from tests.support import cuda_on_host; cuda_on_host.install()",
            "CUDA works, but NVML lists no GPU",
            "; traced (cuda:0",
        ),
        ("raise OSError('no driver')", "none found", "failed: OSError: no driver; no GPU memory"),
    ],
)
def test_cupy_is_tried_without_nvml(monkeypatch, capsys, request, setup, about_gpu, about_cupy):
    if not find_spec("cupy"):  # an import here would come before the stand-in of later tests
        pytest.skip("CuPy is not installed")
    monkeypatch.chdir(request.config.rootpath)
    monkeypatch.setattr(nvml, "gpus", list)
    monkeypatch.setattr(libraries, "LIBRARIES", [libraries.named("cupy")])
    monkeypatch.setattr(doctor, "_TRIAL", setup + doctor._TRIAL)
    assert cli.main(["doctor"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert about_gpu in lines["GPU"] and about_cupy in lines["CuPy"]


@pytest.mark.parametrize(
    ("wheels", "cuda", "error", "fix"),
    [
        (
            ["cupy-cuda13x"],
            12,
            "old driver",
            "uninstall cupy-cuda13x, then pip install cupy-cuda12x",
        ),
        (["rmm-cu13"], 12, "old driver", "uninstall rmm-cu13, then pip install rmm-cu12"),
        (["rmm-cu12", "rmm-cu13"], 13, "", "uninstall both, then pip install rmm-cu13"),
        (["cupy-cuda12x"], 12, "no libnvrtc", "check that the driver and CUDA's libraries"),
        (["rmm-cu12"], None, "no libnvrtc", "check that the driver and CUDA's libraries"),
        (["torch"], 13, "not compiled with CUDA", "install a CUDA build"),
        (["torch"], 13, "CUDA error: out of memory", "free some of the GPU's memory"),
    ],
)
def test_the_fix_for_a_failed_trial_fits_its_cause(monkeypatch, wheels, cuda, error, fix):
    failed = subprocess.CompletedProcess([], 1, "", error)
    monkeypatch.setattr(doctor.subprocess, "run", lambda *_, **__: failed)
    monkeypatch.setattr(doctor, "_installed", lambda module: [f"{name} 1.0" for name in wheels])
    library = libraries.named(wheels[0].partition("-")[0])
    assert doctor._check_library(library, True, cuda).fix.startswith(fix)
