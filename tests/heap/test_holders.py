"""The search, in this process. A test's own locals are roots, as `test_name(): local`."""

import collections
import ctypes
import functools
import gc
import importlib
import mmap
import sys
import threading
import types
import weakref

import numpy as np
import pandas as pd
import pytest

import gpudebug
from gpudebug.heap import _graph, search

SIZE = 123_456  # no other array has it


def array(nbytes=SIZE):
    return np.zeros(nbytes, np.uint8)


def rows_of(nbytes=SIZE):
    table = search.holders()
    return table[table["nbytes"] == nbytes]


def only_row(nbytes=SIZE):
    (row,) = rows_of(nbytes).itertuples()
    return row._replace(path=row.path.split("(): ", 1)[-1])


@pytest.fixture(autouse=True)
def collector_off():
    gc.disable()
    yield
    gc.enable()
    gc.collect(0)


class Plain:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Slotted:
    __slots__ = ("empty", "weights")

    def __init__(self, weights):
        self.weights = weights

    def method(self):
        pass


def closure(kept):
    return lambda: kept


def suspended(batch):
    def batches():
        current = batch.pop()
        yield
        yield current

    generator = batches()
    next(generator)
    return generator


def cached(maxsize, *arguments):
    load = functools.lru_cache(maxsize)(lambda *key: array())
    load(*arguments)
    return load


def in_object_array(item):
    objects = np.empty((2, 3), object)
    objects[1, 2] = item
    return objects


def in_module(table):
    module = types.ModuleType("settings")
    module.table = table
    return module


def raised(activations):
    try:
        raise ValueError
    except ValueError as error:
        return error


Pair = collections.namedtuple("Pair", "left right")
PATHS = {
    "held": array,
    "held.cache['k'][3]": lambda: Plain(cache={"k": [0, 1, 2, array()]}),
    "held[(1, 'a')][0]": lambda: {(1, "a"): (array(),)},
    "held[7]": lambda: collections.OrderedDict({np.int64(7): array()}),
    "held[<Plain>]": lambda: {Plain(): array()},
    "held.<key>.data": lambda: {Plain(data=array()): 1},
    "held.<member>.data": lambda: {Plain(data=array())},
    "held[1]": lambda: collections.deque([0, array()]),
    "held.right": lambda: Pair(0, array()),
    "held.weights": lambda: Slotted(array()),
    "held.__self__.weights": lambda: Slotted(array()).method,
    "held.args[0]": lambda: functools.partial(print, array()),
    "held.<closure kept>": lambda: closure(array()),
    "held.__defaults__[0]": lambda: lambda default=array(): None,  # noqa: B008
    "held.<local current>": lambda: suspended([array()]),
    "held.<lru_cache of (3, 'x')>": lambda: cached(8, 3, "x"),
    "held.<lru_cache of (4)>": lambda: cached(None, 4),
    "held.table": lambda: in_module(array()),
    "held.__class__.shared": lambda: type("Config", (), {"shared": array()})(),
    "held[1, 2]": lambda: in_object_array(array()),
    "held['pixels']": lambda: pd.DataFrame({"pixels": array(), "label": 0.5}),
    "held[['a', 'b']]": lambda: pd.DataFrame(array().reshape(-1, 2), columns=["a", "b"]),
    "held['image'].iloc[0]": lambda: pd.DataFrame({"image": [array(), None]}),
    "held.series": lambda: Plain(series=pd.Series(array())),
    "held.__traceback__.tb_frame, raised(): activations": lambda: raised(array()),
}


def test_paths():
    held = [make() for make in PATHS.values()]
    rows = rows_of()
    del held
    gc.collect(0)
    expected = {f"test_paths(): held[{at}]{path[4:]}" for at, path in enumerate(PATHS)}
    assert set(rows["path"]) == expected and len(rows) == len(PATHS)
    assert set(rows["kind"]) == {"variable"} and set(rows["device"]) == {"host"}


def test_global_of_an_imported_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_data", in_module(array()))
    assert (only_row().path, only_row().kind) == ("my_data.table", "variable")


def test_a_buffer_is_counted_once_and_names_its_other_holders():
    first = array()
    second, views = first, [first[10:], first[::-1], np.frombuffer(memoryview(first), "u1")]
    row = only_row()
    assert (row.path, row.kind, row.address) == ("first", "variable", first.ctypes.data)
    assert [name.split("(): ")[1] for name in row.also_held_by.split(", ")] == ["second", "views"]
    del second, views


def test_largest_first():
    held = [array(SIZE + extra) for extra in (1, 3, 2)]
    table = gpudebug.holders()
    assert table["nbytes"].is_monotonic_decreasing
    assert [p[-3:] for p in table["path"] if "held[" in p] == ["[1]", "[2]", "[0]"]
    del held


@pytest.mark.parametrize(
    ("cut", "kind", "view_bytes"),
    [
        (slice(100), "view", 100),
        (slice(0), "view", 0),
        (slice(None, None, -8), "view", SIZE // 8),
        (slice(100, None), "variable", None),
    ],
)
def test_views(cut, kind, view_bytes):
    part = array()[cut]
    row = only_row()
    assert (row.path, row.kind) == ("part", kind)
    assert pd.isna(row.view_bytes) if view_bytes is None else row.view_bytes == view_bytes
    del part


def test_a_view_is_no_waste_while_its_base_is_wanted_however_far_away():
    deep = [[[array()]]]
    part = deep[0][0][0][:10]
    assert only_row().kind == "variable"
    del part


def test_a_file_mapping_is_not_memory_but_borrowed_bytes_are(tmp_path):
    held = [
        np.frombuffer(mmap.mmap(-1, SIZE), "u1"),
        np.memmap(tmp_path / "f", "u1", "w+", 0, SIZE),
    ]
    assert rows_of().empty
    held.append(np.frombuffer(bytes(SIZE), "u1"))
    assert only_row().path == "held[2]"


def test_a_cycle_is_found_and_left_alone():
    finalized = []
    model = type("Model", (), {"__del__": lambda self: finalized.append(1)})()
    model.me, model.layers = [model], {"w": array()}
    watched = weakref.ref(model)
    del model
    row = only_row()
    assert (row.kind, row.path) == ("cycle", "<Model>.layers['w']")
    assert watched() is not None and not finalized


def test_what_only_c_code_holds_is_unknown():
    import ctypes

    holder = [array(2 << 20)]
    address = id(holder)
    ctypes.pythonapi.Py_IncRef(ctypes.c_void_p(address))
    del holder
    row = only_row(2 << 20)
    ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(address))
    assert (row.kind, row.path) == ("unknown", "<list>[0]")


def test_locals_of_another_thread():
    ready, done = threading.Event(), threading.Event()

    def loader():
        batch = array()
        ready.set()
        done.wait()
        return batch

    thread = threading.Thread(target=loader)
    thread.start()
    ready.wait()
    paths = list(rows_of()["path"])
    done.set()
    thread.join()
    assert paths == ["loader(): batch"]


def test_a_very_long_chain_gets_a_short_path():
    chain = array()
    for _ in range(50_000):
        chain = [chain]
    assert only_row().path == "chain…[0][0][0]"


def test_buffers_past_the_spelled_ones_are_still_listed(monkeypatch):
    monkeypatch.setattr(search, "SPELLED_PATHS", 0)
    held = {"a": array()}
    assert only_row().path == "held…"
    del held


def test_no_code_of_the_user_runs():
    importlib.import_module("xarray")  # whose classes are abstract
    calls = []

    def spy(name, result=0):
        return lambda *arguments: calls.append(name) or result

    traps = "__repr__ __str__ __eq__ __len__ __iter__ __getitem__ __getattribute__ __bool__"
    traps += " __format__ items keys values __array__ __torch_function__"
    methods = {name: spy(name) for name in traps.split()} | {"__hash__": spy("__hash__")}
    names = "__class__ __dict__ nbytes base dtype _fields _mgr args __traceback__"
    properties = {name: property(spy(name)) for name in names.split()}
    meta = type("Meta", (type,), methods | {"__module__": property(spy("__module__"))})

    def trap(base):
        return meta("Trap", (base,), methods | properties)

    plain, listed, mapping, error = trap(object)(), trap(list)(), trap(dict)(), trap(Exception)()
    object.__setattr__(plain, "data", array())
    list.append(listed, array())
    dict.__setitem__(mapping, trap(object)(), array())
    object.__setattr__(error, "data", array())
    subclass = type("Trap", (np.ndarray,), methods | properties)
    held = [plain, listed, mapping, error, trap(tuple)([array()]), array().view(subclass)]
    calls.clear()
    paths = sorted(path.split("(): ")[1] for path in rows_of()["path"])
    assert calls == []
    assert paths == [
        "error.data",
        "held[4][0]",
        "held[5]",
        "listed[0]",
        "mapping[<Trap>]",
        "plain.data",
    ]
    del held


def test_the_search_keeps_nothing_alive():
    local, generator = array(), suspended([array(SIZE + 1)])
    table = gpudebug.holders()
    watched = weakref.ref(local)
    del local, generator
    assert watched() is None
    assert {SIZE, SIZE + 1} <= set(table["nbytes"]) and rows_of(SIZE + 1).empty
    resizable = array()
    gpudebug.holders()
    resizable.resize(10)  # refuses an array that anything else refers to


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(enabled):
    gc.enable() if enabled else gc.disable()
    search.holders()
    assert gc.isenabled() == enabled


def test_an_object_on_a_free_list_is_left_alone():
    """Python 3.12.3's _asyncio shows the collector dead iterators. Here a list does."""
    holder = [dead := array(8)]
    count = ctypes.c_ssize_t.from_address(id(dead))
    alive, count.value = count.value, 0
    try:
        objects, *_ = _graph.snapshot(list, [holder], (np.ndarray,))
    finally:
        count.value = alive
    assert [id(each) for each in objects] == [id(holder)]


def test_the_line_that_made_it_outlasts_the_recording():
    with gpudebug.record():
        held = np.zeros(3_000_001, np.uint8)
    for _ in range(9):
        with gpudebug.record():
            pass
    table = gpudebug.holders().query("nbytes == 3_000_001")
    assert table["source"].tolist() == ["held = np.zeros(3_000_001, np.uint8)"]
    assert table["filename"].tolist() == [__file__]
    del held


def test_a_reused_address_is_not_blamed_on_the_old_line(cp):
    with gpudebug.record():
        old = cp.empty(SIZE, "u1")
    address = old.data.ptr
    with gpudebug.record():
        del old
    new = cp.empty(SIZE, "u1")
    assert new.data.ptr == address
    assert gpudebug.holders().query("address == @address")["filename"].tolist() == [""]
