import math
import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpudebug.analysis.timeline.sparklines import BUCKETS, MAX_SERIES, Board, board_of
from gpudebug.store.tables.vitals import VITALS
from gpudebug.store.trace import Trace
from gpudebug.views.vitals import vitals_html, vitals_text

DAY_NS = 86_400 * 10**9


def add(board, time_ns, number, name="Train"):
    board.add(time_ns, name, "loss", repr(number), "float", False, "")


def test_a_day_takes_no_more_room_than_a_minute_and_keeps_its_one_spike():
    board, sizes = Board(), []
    for step in range(40_000):
        add(board, step * DAY_NS // 40_000, 1e9 if step == 777 else float(step % 7))
        if step % 1000 == 999:
            sizes.append(len(pickle.dumps(board)))
    (series,) = board.series.values()
    assert BUCKETS / 2 <= len(series.buckets) <= BUCKETS
    assert max(sizes) < 2.1 * sizes[0]
    assert "0 to 1,000,000,000" in vitals_text(board)


def test_endless_new_names_are_cut_off_and_it_says_so():
    board = Board()
    for number in range(MAX_SERIES + 50):
        add(board, number, 1.0, name=f"n{number}")
    assert len(board.series) == MAX_SERIES
    assert vitals_text(board).endswith(f"Only the first {MAX_SERIES} vitals are shown.")


@given(st.lists(st.tuples(st.integers(0, 10**6), st.floats()), min_size=1, max_size=300))
def test_live_and_stored_histories_give_the_same_picture_of_any_numbers(points):
    points = [(0, 1.0), *sorted(points, key=lambda point: point[0])]
    live = Board()
    for time_ns, number in points:
        add(live, time_ns, number)
    rows = [
        {"time_ns": time_ns, "name": "Train", "attr": "loss", "value": repr(n), "type": "float"}
        for time_ns, n in points
    ]
    stored = board_of(Trace(tables={VITALS.name: VITALS.build(rows)}))
    (ours,), (theirs,) = live.series.values(), stored.series.values()
    np.testing.assert_equal(ours.buckets, theirs.buckets)
    assert np.nanmax(list(ours.buckets.values())) == max(n for _, n in points if math.isfinite(n))
    assert "nan" not in vitals_html(live).partition("<svg")[2].partition("</svg>")[0]
    assert vitals_text(live).startswith("Yours\n  Train.loss")


def test_a_text_sparkline_rises_with_its_numbers():
    board = Board()
    for step in range(240):
        add(board, step * 1024, float(step // 30))
    assert "▁▁▁▂▂▂▃▃▃▄▄▄▅▅▅▆▆▆▇▇▇███" in vitals_text(board)
