"""A C function refuses arrays that do not fit. It never reads or writes past them."""

from dataclasses import dataclass

import numpy as np
import pytest

from gpudebug.analysis.memory import _ledger
from gpudebug.analysis.timeline import _scan
from gpudebug.formats.rmm import _rows
from gpudebug.formats.rmm.scan import KNOWN_LANE, ROW
from gpudebug.heap import _graph

LINE = b"7,00:00:01.5,free,0x10,8\n"


@dataclass
class Function:
    call: object
    inputs: dict
    outputs: dict
    ids: tuple = ()  # the arrays whose values are used as indices
    may_be_shorter: tuple = ()

    def __call__(self, **changed):
        arrays = {name: array.copy() for name, array in (self.inputs | self.outputs).items()}
        arrays |= changed
        self.call(*arrays.values())
        return arrays


def i32(*values):
    return np.array(values, np.int32)


def i64(*values):
    return np.array(values, np.int64)


def zeros(*shape):
    return np.zeros(shape, np.int64)


# Two blocks are made, and the first is freed.
ACTION, LANE, LINE_ID = np.array([1, 1, 2], np.uint8), i32(0, 1, 0), i32(0, 1, 0)
PARTNER, DELTA = i32(2, -1, 0), i64(8, 4, -8)
GROUPED = {"action": ACTION, "lane": LANE, "group_of_lane": i32(0, 1), "delta": DELTA}
BANDED = {"lane": LANE, "line": LINE_ID, "partner": PARTNER, "delta": DELTA}
BANDED |= {"of_lane": i32(0, 0), "of_line": i32(0, 1), "of_size": np.zeros(64, np.int32)}
INDEX = {"summaries": zeros(1, 5), "before": zeros(1, 2), "highs": zeros(1, 2)}
INDEX["summaries"][0, 3] = np.iinfo(np.int64).max  # a block of the chunk is never freed
BAND_IDS = ("lane", "line", "partner", "of_lane", "of_line", "of_size")


def scanning(function):
    return lambda *arrays: function(0, True, 4, arrays)


FUNCTIONS = {
    "pair": Function(
        _ledger.pair,
        {"action": ACTION, "lane": LANE, "pool": i32(0, 0), "address": np.uint64([16, 32, 16])},
        {"partner": i32(0, 0, 0)},
        ids=("lane",),
    ),
    "settle": Function(
        _ledger.settle,
        {"action": ACTION, "partner": PARTNER},
        {"size": i64(8, 4, 0), "line": LINE_ID},
        ids=("partner",),
    ),
    "total_groups": Function(
        _ledger.total_groups, GROUPED, {"groups": zeros(2, 6)}, ids=("lane", "group_of_lane")
    ),
    "total_lines": Function(
        lambda *arrays: _ledger.total_lines(arrays, 2, 10),
        GROUPED | {"time": i64(1, 2, 3), "partner": PARTNER, "line": LINE_ID, "all": zeros(2, 6)},
        {"lines": zeros(2, 2, 8)},
        ids=("lane", "group_of_lane", "partner", "line"),
    ),
    "totals": Function(
        scanning(_scan.totals),
        BANDED,
        {"live": zeros(2), "high": zeros(2), "peak": zeros(2), "area": np.zeros(2), "at": zeros(1)},
        ids=BAND_IDS,
    ),
    "build": Function(scanning(_scan.build), BANDED, INDEX | {"live": zeros(2)}, ids=BAND_IDS),
    "columns": Function(
        scanning(_scan.columns),
        BANDED | INDEX | {"edges": i64(0, 3)},
        {"live": zeros(2), "high_seqs": zeros(1), "lows": zeros(1), "band_highs": zeros(1, 2)},
        ids=(*BAND_IDS, "edges"),
    ),
    "states": Function(
        scanning(_scan.states),
        BANDED | INDEX | {"seqs": i64(-1, 2)},
        {"live": zeros(2, 2)},
        ids=(*BAND_IDS, "seqs"),
    ),
    "largest": Function(
        scanning(_scan.largest),
        BANDED | INDEX | {"range": i64(2, 3)},
        {"found": i64(-1)},
        ids=("lane", "line", "range"),
        may_be_shorter=("found",),
    ),
    "link_edges": Function(
        _graph.link_edges,
        {"sources": i32(0, 1)},
        {"first": i32(-1, -1), "next": i32(0, 0)},
        ids=("sources",),
    ),
    "spread": Function(
        lambda *arrays: _graph.spread(arrays, 1),
        {"first": i32(0, -1, -1), "next": i32(1, -1), "targets": i32(1, 2)},
        {"parent": i32(0, -1, -1)} | {name: i32(0, 0, 0) for name in ("depth", "origin", "queue")},
        ids=("first", "next", "targets", "queue"),
    ),
    "parse": Function(
        lambda *arrays: _rows.parse(LINE, 0, b"htaps", b",", *arrays),
        {"known_lanes": np.zeros(4, KNOWN_LANE)},
        {"rows": np.zeros(1, ROW)},
        may_be_shorter=("rows",),
    ),
    "format": Function(
        lambda events: _rows.format(events, [(b"7,", b"\n")]),
        {"events": np.uint64([1, 2, 16, 8, 0])},
        {},
        ids=("events",),
    ),
}


@pytest.fixture(params=FUNCTIONS)
def function(request):
    chosen = FUNCTIONS[request.param]
    chosen()  # so that each refusal is due to the one thing that a test changes
    return chosen


def test_an_array_that_is_too_short_is_refused(function):
    for name, array in (function.inputs | function.outputs).items():
        if name in function.may_be_shorter:
            function(**{name: array[:-1].copy()})
            continue
        with pytest.raises(ValueError):
            function(**{name: array.ravel()[:-1].copy()})


def test_items_of_another_size_kind_or_byte_order_are_refused(function):
    for name, array in (function.inputs | function.outputs).items():
        same_size = {"i": f"f{array.itemsize}", "u": f"i{array.itemsize}", "f": "i8"}
        others = ["i2", same_size.get(array.dtype.kind, "i8")]
        if array.itemsize > 1 and not array.dtype.names:
            others.append(array.dtype.newbyteorder())
        for dtype in others:
            with pytest.raises(TypeError, match="must be an array of"):
                function(**{name: np.zeros(array.shape, dtype)})
        with pytest.raises(TypeError):
            function(**{name: None})


def test_strided_and_misaligned_arrays_are_refused(function):
    for name, array in (function.inputs | function.outputs).items():
        if array.size > 1:
            with pytest.raises(ValueError, match="contiguous"):
                function(**{name: array.repeat(2)[::2]})
        if array.itemsize > 1:
            shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype)
            with pytest.raises(ValueError, match="aligned"):
                function(**{name: shifted})


def test_a_read_only_output_is_refused(function):
    for name, array in function.outputs.items():
        with pytest.raises(ValueError, match="writable"):
            function(**{name: np.frombuffer(array.tobytes(), array.dtype)})


@pytest.mark.parametrize("wild", [4, 2**31 - 1])
def test_an_id_past_the_end_is_refused(function, wild):
    for name in function.ids:
        array = (function.inputs | function.outputs)[name]
        with pytest.raises(ValueError, match=r"unknown|out of range"):
            function(**{name: np.full_like(array, wild)})


def test_a_negative_lane_line_or_node_is_refused(function):
    for name in {"lane", "line", "sources", "targets", "edges", "seqs"} & set(function.ids):
        with pytest.raises(ValueError, match=r"unknown|out of range"):
            function(**{name: np.full_like(function.inputs[name], -2)})


def test_a_refusal_names_the_array_and_lets_go_of_it():
    action = bytearray(ACTION)
    with pytest.raises(ValueError, match="partner has length 2, not 3"):
        FUNCTIONS["pair"](action=action, partner=i32(0, 0))
    action.clear()  # a buffer that is still held cannot be resized


def test_the_most_negative_size_wraps_around():
    lowest = np.iinfo(np.int64).min
    assert FUNCTIONS["settle"](size=i64(lowest, 4, 0))["size"][2] == lowest


def test_edges_that_are_chained_in_a_circle_are_refused():
    with pytest.raises(ValueError, match="unknown node or edge"):
        FUNCTIONS["spread"](next=i32(1, 0))


@pytest.mark.parametrize("chunk", [0, -1, 2**62])
def test_a_chunk_size_out_of_range_is_refused(chunk):
    with pytest.raises(ValueError, match="chunk size"):
        _scan.build(0, False, chunk, (*BANDED.values(), *INDEX.values(), zeros(2)))


@pytest.mark.parametrize("offset", [-1, len(LINE) + 1])
def test_an_offset_outside_the_log_is_refused(offset):
    with pytest.raises(ValueError, match="offset"):
        _rows.parse(LINE, offset, b"htaps", b",", np.zeros(4, KNOWN_LANE), np.zeros(1, ROW))


@pytest.mark.parametrize("lane", [None, (b"7,",), ("7,", "\n")])
def test_a_lane_that_is_no_pair_of_bytes_is_refused(lane):
    with pytest.raises(ValueError, match="pair of bytes"):
        _rows.format(np.uint64([1, 2, 16, 8, 0]), [lane])
