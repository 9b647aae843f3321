from hypothesis import given
from hypothesis import strategies as st

from gpudebug.capture.cluster.link import skew_from

delays = st.lists(st.tuples(st.integers(0, 10**7), st.integers(0, 10**7)), min_size=1, max_size=5)


def pings(skew, delays):
    return [(0, there - skew, there + back) for there, back in delays]


@given(st.integers(-(10**13), 10**13), delays)
def test_the_true_skew_is_within_the_stated_error_which_is_within_the_best_round_trip(skew, delays):
    estimate, error = skew_from(pings(skew, delays))
    assert abs(estimate - skew) <= error <= min(map(sum, delays))


@given(delays)
def test_clocks_that_agree_are_left_exactly_as_they_are(delays):
    assert skew_from(pings(0, delays))[0] == 0
