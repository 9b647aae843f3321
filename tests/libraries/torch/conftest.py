import gc

import pytest


@pytest.fixture
def compiler():
    """While any compiled function is alive, the call tracer stays out of all functions."""
    yield
    pytest.importorskip("torch").compiler.reset()
    gc.collect()
