import gc

import pytest

from tests.support.traced_calls import traced


@pytest.fixture
def compiler():
    """While any compiled function is alive, the call tracer stays out of all functions."""
    yield
    pytest.importorskip("torch").compiler.reset()
    while gc.collect():  # what one collection frees lets go of more, through Dynamo's callbacks
        pass
    notes = traced("pass", namespace={"searches": "the whole heap"}).notes
    assert not any("torch.compile" in note for note in notes), "it would spoil later tests"
