import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import gpudebug
from gpudebug.capture.muting import muted


def warn():
    warnings.warn("the user's", UserWarning, stacklevel=1)


@pytest.fixture
def shown():
    with warnings.catch_warnings(record=True, action="default") as log:
        yield log


@contextmanager
def our_thread_inside(**filter):
    """Gives a function that runs code in that thread, and in that block."""

    def block():
        with muted(), warnings.catch_warnings(**filter):
            yield

    steps = block()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(next, steps).result()
        yield lambda work: thread.submit(work).result()
        thread.submit(next, steps, None).result()


def test_our_filters_hold_in_our_thread_only(shown):
    with our_thread_inside(action="error") as run:
        with pytest.raises(UserWarning):
            run(warn)
        warn()
        assert len(pickle.loads(pickle.dumps(warnings.filters))) == len(warnings.filters)
    with our_thread_inside(record=True) as run:
        run(lambda: warnings.warn("ours", stacklevel=1))
        warnings.warn("the user's too", stacklevel=1)
    assert [str(each.message) for each in shown] == ["the user's", "the user's too"]


def test_what_the_user_sets_meanwhile_stays(shown):
    before = list(warnings.filters)
    with our_thread_inside(action="ignore"):
        warnings.simplefilter("error", UserWarning)
    assert warnings.filters == [("error", None, UserWarning, None, 0), *before]


def test_blocks_that_overlap_across_threads_leave_nothing_behind(shown):
    before, users_block = list(warnings.filters), warnings.catch_warnings()
    with our_thread_inside(action="ignore"):
        users_block.__enter__()
    users_block.__exit__(None, None, None)
    assert warnings.filters == before


def test_a_filter_that_a_library_adds_on_import_stays_and_nothing_is_shown_again(shown):
    warn()
    with muted():
        warnings.filterwarnings("ignore", "the library's")
    warn()
    warnings.warn("the library's", stacklevel=1)
    assert len(shown) == 1


def test_recordings_and_imports_in_them_do_not_repeat_a_warning(shown, tmp_path, monkeypatch):
    (tmp_path / "warns_once_helper.py").write_text("def double(a):\n    return a * 2")
    monkeypatch.syspath_prepend(tmp_path)
    with gpudebug.record(tensors=True):  # what we import for the first time comes before
        pass
    for options in [{}, {"tensors": True}]:
        warn()
        with gpudebug.record(**options):
            warn()
            with pytest.raises(MemoryError):
                np.empty(1 << 50, "u1")
            if options:
                __import__("warns_once_helper").double(np.ones(3))
            warn()
    warn()
    assert len(shown) == 1


def test_the_live_widget_does_not_repeat_a_warning(kernel):
    reply = kernel.ok("""%%gpudebug
import time
from gpudebug.widgets.app import _open_views
zeros, earlier, traces = np.zeros(3), list(_open_views), []
while len(traces) < 3:
    np.log(zeros)
    time.sleep(0.01)
    for view in _open_views:
        if view not in earlier and not any(view._tabs.trace is seen for seen in traces):
            traces.append(view._tabs.trace)
""")
    assert reply.stderr.count("RuntimeWarning") == 1
