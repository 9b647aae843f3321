"""History and tracebacks in a real kernel: what counts as stale, and what a release touches."""

import gc
import mmap
import re

import pytest

import gpudebug

FAILING = """
    def step(given=None):
        local = host(3)
        raise ValueError
"""


def test_a_variable_is_never_called_history_or_traceback(notebook):
    notebook.ok(FAILING)
    shown = notebook.ok("deep = {'a': [[host(5)]]}\ndeep['a'][0][0].view('u1')").count
    failed = notebook.run("step(deep['a'][0][0])").count
    assert notebook.holders() == [
        (5, "variable", "deep['a'][0][0]"),
        (3, "traceback", f"traceback of In[{failed}], step(): local"),
    ]
    also = notebook.eval("gpudebug.holders()['also_held_by'][0]")
    assert also == f"Out[{shown}], _, traceback of In[{failed}]"


def test_ways_to_reach_the_shell_do_not_make_history_a_variable(notebook):
    notebook.ok("import sys, IPython\nshell, saved, f = get_ipython(), Out, lambda: 0")
    shown = notebook.ok("[host(3).view('u1')]").count
    assert notebook.holders() == [(3, "history", f"Out[{shown}][0]")]


def test_release_spares_variables_and_other_history(notebook):
    text = notebook.ok("'no array here'").count
    wanted = notebook.ok("kept = host(2).view('u1')\nkept").count
    stale = notebook.ok("{'kept': kept, 'lost': host(3).view('u1')}").count
    notebook.ok("result = gpudebug.release()")
    assert notebook.eval("(result.freed_bytes, result.returned_bytes)") == (3 << 20, 0)
    assert notebook.eval("sorted(Out)") == [text, wanted]
    assert notebook.eval(f"(_, __ is kept, ___, '_{stale}' in globals())") == (
        *("", True, "no array here", False),
    )
    assert notebook.holders() == [(2, "variable", "kept")]
    notebook.ok("1 + 1")
    assert notebook.eval("_") == 2


@pytest.mark.parametrize("code", ["for _ in [host(3)]: pass", "_999 = host(3)"])
def test_an_underscore_that_the_user_bound_is_a_variable(notebook, code):
    notebook.ok("'shown'")
    notebook.ok(code)
    notebook.ok("%gpu_release")
    assert [row[:2] for row in notebook.holders()] == [(3, "variable")]


def test_dry_run_only_tells(gpu_notebook):
    gpu_notebook.ok("cp.zeros(3 * M, 'u1')")
    gpu_notebook.ok("gpu(8);")
    failed = gpu_notebook.run("(lambda x: 1 / 0)(host(2))").count
    before = gpu_notebook.holders(), gpu_notebook.eval("pool.total_bytes()")
    text = gpu_notebook.ok("%gpu_release --dry-run").stdout
    assert "cuda:0: would free 3.0 MiB of arrays and return up to 8.0 MiB of idle blocks." in text
    assert f"%debug would no longer work for In[{failed}]." in text
    assert (gpu_notebook.holders(), gpu_notebook.eval("pool.total_bytes()")) == before


@pytest.mark.parametrize(
    "failure",
    [
        "try: step()\nexcept ValueError as error: raise KeyError from error",
        "try: step()\nexcept ValueError as e: box = [e]\nraise ExceptionGroup('', [box.pop()])",
        "host(3).no_such_attribute",
        "import asyncio; await asyncio.to_thread(step)",
    ],
)
def test_errors_of_every_shape_are_released(notebook, failure):
    notebook.ok(FAILING)
    assert notebook.run(failure).status == "error"
    assert [row[:2] for row in notebook.holders()] == [(3, "traceback")]
    assert "host: released 3.0 MiB" in notebook.ok("%gpu_release").stdout
    assert notebook.holders() == []


def test_release_after_debugging(notebook):
    notebook.ok(FAILING)
    notebook.run("step()")
    client = notebook.kernel.client
    message_id = notebook.kernel.send("%debug", allow_stdin=True)
    for command in ("p local.shape", "q"):
        client.get_stdin_msg(timeout=60)
        client.input(command)
    assert "(3,)" in notebook.kernel.collect(message_id).stdout
    assert [row[:2] for row in notebook.holders()] == [(3, "traceback")]
    assert "host: released 3.0 MiB" in notebook.ok("%gpu_release").stdout
    assert notebook.holders() == []
    assert "No traceback has been produced" in notebook.ok("%debug").stderr


def test_an_error_that_holds_nothing_or_that_the_user_saved_stays_debuggable(notebook):
    notebook.ok(FAILING)
    notebook.run("step()")
    notebook.ok("import sys, traceback\nsaved = sys.last_value")
    notebook.ok("host(2).view('u1')")
    assert "%debug" not in notebook.ok("%gpu_release").stdout
    assert [row[:2] for row in notebook.holders()] == [(3, "variable")]
    assert notebook.eval("traceback.extract_tb(sys.last_traceback)[-1].name") == "step"


def test_what_could_not_be_cleared_is_told(notebook):
    notebook.ok("import ctypes\nx = host(3).view('u1')\nx")
    notebook.ok("at = ctypes.c_void_p(id(x)); ctypes.pythonapi.Py_IncRef(at); del x")
    notebook.ok("result = gpudebug.release(); ctypes.pythonapi.Py_DecRef(at);")
    assert notebook.eval("result.freed_bytes") == 0
    assert "Could not clear 3.0 MiB" in notebook.eval("str(result)")


def test_blocks_that_share_a_segment_with_live_data_stay_cached(gpu_notebook):
    gpu_notebook.ok("gpu(32); pin = gpu(1)")
    assert "31.0 MiB stays cached: it shares segments" in gpu_notebook.ok("%gpu_release").stdout


@pytest.mark.parametrize("line", ["%gpu_release --force", "%gpu_holders -n 0", "%gpu_holders x"])
def test_bad_options(notebook, line):
    reply = notebook.run(line)
    assert reply.error.startswith("UsageError") and line.split()[-1] in reply.error


def test_the_list_can_be_shortened(notebook):
    notebook.ok("a, b, c = host(3), host(2), host(1)")
    *_, first, rest = notebook.ok("%gpu_holders -n 1").stdout.splitlines()
    assert (first.split(), rest.split()) == (
        ["3.0", "MiB", "variable", "a"],
        ["3.0", "MiB", "(2", "smaller", "buffers)"],
    )


def test_trifles_and_our_own_arrays_are_not_listed(notebook):
    notebook.ok("a = host(100)\nnp.ones(10)")
    assert [line.split() for line in notebook.ok("%gpu_holders").stdout.splitlines()[2:]] == [
        ["100.0", "MiB", "variable", "a"],
        ["80", "B", "(1", "smaller", "buffer)"],
    ]
    assert notebook.ok("%gpu_release").stdout.endswith("held by a.\n")


BORROWED = {
    "bytes": ("bytes(50 * M)", "np.frombuffer(owner)"),
    "in a dictionary": ("{'raw': bytearray(50 * M)}", "np.frombuffer(memoryview(owner['raw']))"),
    "a stream's buffer": ("io.BytesIO(bytes(50 * M))", "np.frombuffer(owner.getbuffer())"),
    "a stream's value": ("io.BytesIO(bytes(50 * M))", "np.frombuffer(owner.getvalue())"),
    "ctypes": ("(ctypes.c_char * (50 * M))()", "np.frombuffer(owner)"),
    "Arrow": ("pa.table({'x': pa.repeat(1.0, 50 * M // 8)})", "owner['x'].chunk(0).to_numpy()"),
}


@pytest.mark.parametrize(("owner", "view"), BORROWED.values(), ids=BORROWED)
def test_borrowed_memory_counts_only_when_its_owner_goes(notebook, owner, view):
    notebook.ok(f"import ctypes, io, pyarrow as pa\nowner = {owner}")
    notebook.ok("spent = pa.table({'x': [1]}); spent.to_pandas(self_destruct=True);")
    notebook.ok(view)
    assert "%gpu_release" not in notebook.ok("%gpu_holders").stdout
    assert notebook.eval("gpudebug.release(dry_run=True).freed_bytes") == 0
    notebook.ok("result = gpudebug.release()")
    assert notebook.eval("result.freed_bytes") == 0
    assert "belongs to owner" in notebook.eval("result.text")
    notebook.ok("del owner")
    assert notebook.eval("gpudebug.release().freed_bytes") == 50 << 20


@pytest.mark.parametrize("make", [bytearray, lambda size: mmap.mmap(-1, size)])
def test_a_stale_tensor_over_memory_that_a_variable_owns_is_not_promised(make):
    torch = pytest.importorskip("torch")
    owner = make(7 << 20)
    gc.collect()
    gc.disable()
    try:
        cycle = [torch.frombuffer(owner, dtype=torch.uint8)]
        cycle.append(cycle)
        del cycle
        forecast = gpudebug.release(dry_run=True)
    finally:
        gc.enable()
    assert re.search(r"7.0 MiB that an old output or error shows belongs to .*owner", forecast.text)


def test_memory_of_an_unknown_owner_is_not_counted(notebook):
    notebook.ok("""
        import ctypes
        owner = bytearray(50 * M)
        address = np.frombuffer(owner).ctypes.data
    """)
    notebook.ok("np.frombuffer((ctypes.c_char * (50 * M)).from_address(address))")
    notebook.ok("result = gpudebug.release()")
    assert notebook.eval("result.freed_bytes") == 0
    assert "did not shrink by the 50.0 MiB" in notebook.eval("result.text")
