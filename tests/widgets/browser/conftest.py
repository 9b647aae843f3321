"""One JupyterLab and one Chromium for every test in this folder."""

from pathlib import Path

import pytest

from tests.support import jupyter_lab


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.browser)


@pytest.fixture(scope="session")
def chromium():
    with jupyter_lab.chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def shared_lab(chromium, tmp_path_factory):
    with jupyter_lab.start(chromium, tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """An empty notebook whose kernel has the extension loaded. A script error fails the test."""
    shared_lab.reset()
    yield shared_lab
    assert shared_lab.script_errors == []
    assert shared_lab.outside_requests == []
