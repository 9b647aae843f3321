import pytest

from gpudebug import Recording
from gpudebug.errors import UsageError
from tests.support.traces import GPU, make_trace

MIB = 1 << 20
EVENTS = [("+", 1, 4 * MIB, 1), ("+", 2, 2 * MIB, 2, 1), ("-", 1, 0, 3), ("+", 0, 0, 3)]
POOLS = [GPU, GPU | {"allocator": "torch"}]


@pytest.fixture
def rec():
    return Recording(make_trace(EVENTS, POOLS, "a = cupy()\nb = torch()\ndel a"))


def test_the_peak_is_the_devices_over_all_allocators(rec):
    rec.assert_peak_below(6 * MIB + 1)
    rec.assert_peak_below("5MiB", allocator="cupy")
    with pytest.raises(AssertionError) as failure:
        rec.assert_peak_below("6MiB")
    assert str(failure.value).splitlines() == [
        "The peak on cuda:0 was 6.0 MiB (6,291,456 bytes), not below 6.0 MiB (6,291,456 bytes).",
        "     At peak  Line          Source",
        "     4.0 MiB  In[1] line 1  a = cupy()",
        "     2.0 MiB  In[1] line 2  b = torch()",
    ]


def test_leaks(rec):
    rec.assert_no_leaks(allocator="cupy")
    rec.assert_no_leaks("2MiB")
    with pytest.raises(AssertionError, match=r"(?s)in 1 block was never freed.*b = torch\(\)"):
        rec.assert_no_leaks(2 * MIB - 1)


def test_freeing_something_older_does_not_hide_a_leak():
    with pytest.raises(AssertionError, match="10 B in 1 block"):
        Recording(make_trace([("-", 1, MIB, 1), ("+", 2, 10, 2)])).assert_no_leaks()


@pytest.mark.parametrize("check", ["assert_peak_below", "assert_no_leaks"])
@pytest.mark.parametrize(
    ("size", "space", "message"),
    [
        ("lots", {}, "'lots' is not a size"),
        (-1, {}, "must be 0 or more"),
        ("1G", {"gpu": "cuda:0"}, "no option 'gpu'"),
        ("1G", {"device": "cuda0"}, r"device='cuda0'. Spaces: cuda:0 \(CuPy\)"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(rec, check, size, space, message):
    with pytest.raises(UsageError, match=message):
        getattr(rec, check)(size, **space)


def test_a_recording_with_dropped_events_proves_nothing():
    with pytest.raises(AssertionError, match="dropped 3 events"):
        Recording(make_trace(EVENTS, POOLS, dropped_events=3)).assert_peak_below("1G")
