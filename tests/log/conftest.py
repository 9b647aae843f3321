import pytest

from gpudebug import log


@pytest.fixture(autouse=True)
def default_levels(monkeypatch):
    yield
    for name in ("GPUDEBUG_LOG", "GPUDEBUG_SUBMODULE_LOG"):
        monkeypatch.delenv(name, raising=False)
    for submodule in [None, *log._overrides, *log._loggers]:
        log.set_log_level(None, submodule)
