"""`gpudebug doctor` where NVML lists no GPU."""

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
    pytest.importorskip("cupy")
    monkeypatch.chdir(request.config.rootpath)
    monkeypatch.setattr(nvml, "gpus", list)
    monkeypatch.setattr(libraries, "LIBRARIES", [libraries.named("cupy")])
    monkeypatch.setattr(doctor, "_TRIAL", setup + doctor._TRIAL)
    assert cli.main(["doctor"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert about_gpu in lines["GPU"] and about_cupy in lines["CuPy"]
