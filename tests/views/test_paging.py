import numpy as np
import pandas as pd
import pytest

from gpudebug.views.paging import Column, Pager


@pytest.fixture
def pager():
    columns = {
        "address": np.array([2**64 - 1, 255, 7], np.uint64),
        "count": pd.array([2, None, 2**62 + 1], "Int64"),
        "name": pd.Categorical(["a.*", "Beta", None]),
        "mean": [np.nan, 0.5, -1.0],
        "mixed": [(2, 3), "text", None],
    }
    return Pager(pd.DataFrame(columns, index=[10, 20, 30]), page_size=2)


def positions(pager, search="", sort=None, descending=False, number=0):
    pager.query(search, sort, descending, number)
    return pager.page()["positions"]


def test_values_arrive_whole_and_missing_ones_empty(pager):
    assert pager.page()["rows"][0] == ["18446744073709551615", "2", "a.*", "nan", "(2, 3)"]
    pager.query("", None, False, 99)
    assert pager.page()["rows"] == [["7", "4611686018427387905", "", "-1", ""]]


@pytest.mark.parametrize(
    ("search", "found"),
    [("bET", [1]), (".*", [0]), ("0xff", [1]), ("beta 7", []), ("-1", [2]), ("9" * 30, [])],
)
def test_search_wants_every_word_as_text_or_as_an_integer(pager, search, found):
    assert positions(pager, search) == found


def test_sorting_goes_by_value_with_missing_last(pager):
    assert positions(pager, sort="address") == [2, 1]
    assert positions(pager, sort="count", descending=True) == [2, 0]
    assert positions(pager, sort="mixed")[0] == 0


def test_turning_to_a_row_drops_a_search_that_hides_it(pager):
    pager.query("beta", None, False, 0)
    pager.turn_to(30)
    page = pager.page(30)
    assert (page["positions"], page["selected"], page["query"]["search"]) == ([1, 2], 2, "")


def test_a_last_page_is_filled_up_only_for_a_row_that_is_turned_to(pager):
    pager.turn_to(30)
    assert (pager.page(30)["first"], pager.page(30)["positions"]) == (1, [1, 2])
    pager.query("", None, False, 1)
    assert (pager.page(30)["first"], pager.page(30)["positions"]) == (2, [2])


def test_only_the_page_is_formatted():
    seen = []
    column = Column("n", format=lambda value: seen.append(value) or "")
    Pager(pd.DataFrame({"n": np.arange(100_000)}), [column], 3).page()
    assert seen == [0, 1, 2]


def test_words_that_stand_together_in_a_cell_are_searched_together():
    rows = {"place": ["In[1] line 2", "In[1] line 3"], "address": ["0x33", "0x44"]}
    pager = Pager(pd.DataFrame(rows))
    assert (positions(pager, "Line  3"), positions(pager, "line 0x33")) == ([1], [0])
