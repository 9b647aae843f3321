import pytest

from gpudebug.capture.vitals import registry as vitals


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    for name in ("GPUDEBUG_VITAL", "TORCH_VITAL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(vitals, "_current", {("CUDA", "used"): vitals.CUDA_UNUSED})
    monkeypatch.setattr(vitals, "_environment_seen", False)
