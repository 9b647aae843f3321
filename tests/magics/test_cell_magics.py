import os
import sys

import pexpect
import pytest

import gpudebug

ACTIVE = "len(gpudebug.capture.session.active)"


def test_the_report_names_the_peak_its_lines_and_what_is_live(kernel):
    earlier = kernel.ok("def scratch():\n    return np.empty(3 << 20, 'u1')")
    reply = kernel.ok("%%trace_alloc\nkept = np.empty(1 << 20, 'u1')\nscratch();")
    assert f"host (NumPy): peak 4.0 MiB at In[{earlier.count}] line 2" in reply.text
    row = next(line for line in reply.text.splitlines() if "kept = " in line)
    assert row.split()[:8] == ["1.0", "MiB", "1.0", "MiB", "1", f"In[{reply.count}]", "line", "2"]
    assert any(
        "image/png" in shown or "<img" in shown.get("text/html", "") for shown in reply.displays
    )


def test_the_report_follows_an_error(kernel):
    reply = kernel.run("%%trace_alloc\nx = np.empty(1 << 20, 'u1')\n1 / 0")
    assert reply.error == "ZeroDivisionError: division by zero"
    assert "peak 1.0 MiB" in reply.text
    assert reply.kinds.index("error") < reply.kinds.index("display_data")


def test_output_save_and_quiet(kernel, tmp_path):
    path = tmp_path / "a run.gpudebug"
    reply = kernel.run(
        f"%%trace_alloc -q -o rec --save '{path}'  # why\nx = np.empty(77, 'u1')\n1 / 0"
    )
    assert reply.text == ""
    assert kernel.eval("rec.events.equals(gpudebug.last().events)")
    assert gpudebug.load(path).by_line()["source"].tolist() == ["x = np.empty(77, 'u1')"]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--colour", "--colour"),
        ("-o 9lives", "9lives"),
        ("-o", "-o"),
        ("--save /no/such/folder/x", "/no/such/folder"),
        ("--save 'open", "closing quotation"),
        ("--tensor-budget lots", "--tensor-budget"),
        ("--max-calls -1", "--max-calls"),
        ("--log-file", "GPUDEBUG_LOG_FILE"),
        ("--log-file /no/such/folder/x.csv", "/no/such/folder"),
        ("--dask nobody", "nobody"),
    ],
)
def test_a_bad_option_is_named_and_the_cell_does_not_run(kernel, line, named):
    reply = kernel.run(f"%%trace_alloc {line}\nran = True")
    assert reply.error.startswith("UsageError") and named in reply.error and not reply.traceback
    assert kernel.eval(f"('ran' in globals(), {ACTIVE})") == (False, 0)


@pytest.mark.parametrize(
    "header",
    [
        "%%trace_alloc -q -o rec\n%%time",
        "%%time\n%%trace_alloc -q -o rec",
        "%%capture\n%%trace_alloc -o rec",
        "%%trace_alloc -q -o rec\n%%capture",
        "%%timeit -n 3 -r 2\n%%trace_alloc -q -o rec",
        "%%trace_alloc -q\n\n%%vitals\n%%trace_api -o rec",
    ],
)
def test_stacked_magics_make_one_recording(kernel, header):
    kernel.ok(f"{header}\nx = np.empty(4321, 'u1')")
    sources = kernel.eval("rec.blocks.query('nbytes == 4321').source.tolist()")
    assert set(sources) == {"x = np.empty(4321, 'u1')"}
    assert len(sources) == (6 if "timeit" in header else 1)
    assert kernel.eval(ACTIVE) == 0


def test_a_nested_traced_cell_ends_only_its_own_recording(kernel):
    kernel.ok(
        "%%trace_alloc -q -o outer\n"
        "get_ipython().run_cell('%%trace_alloc -q -o inner\\na = np.empty(1, \"u1\")')\n"
        "get_ipython().events.trigger('post_execute')\n"
        "b = np.empty(2, 'u1')"
    )
    assert kernel.eval("[r.by_line().total_bytes.tolist() for r in (inner, outer)]") == [
        [1],
        [2, 1],
    ]


def test_a_silent_execution_ends_and_shows_nothing(kernel):
    reply = kernel.ok("%%trace_alloc -o rec\nx = np.empty(3, 'u1')", silent=True)
    assert reply.text == "" and kernel.eval(f"({ACTIVE}, len(rec.events))") == (0, 1)


def test_run_cell_magic_and_help(kernel):
    call = "get_ipython().run_cell_magic('trace_alloc', '-q -o rec', {!r})"
    assert kernel.ok(call.format("x = np.empty(3, 'u1')\nx.size")).result == "3"
    assert kernel.eval("rec.by_line().source.tolist()") == ["x = np.empty(3, 'u1')"]
    assert kernel.run(call.format("1 / 0")).error.startswith("ZeroDivisionError")
    assert kernel.eval("rec._trace.meta['status']") == "error"
    assert "--log-file [PATH]" in kernel.eval("get_ipython().object_inspect_text('%%trace_alloc')")


def test_a_failed_save_keeps_the_cells_status_and_the_recording(kernel, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    reply = kernel.ok(f"%%trace_alloc -q --save {folder}/x\nimport os; os.rmdir({str(folder)!r})")
    assert "could not save the recording, which gpudebug.last() still has" in reply.stderr


def test_with_nowhere_to_write_the_cell_runs_untraced(kernel):
    setting = "__import__('os').environ['GPUDEBUG_CACHE_DIR']"
    usual = kernel.eval(setting)
    kernel.ok(f"{setting} = '/proc/read-only'")
    reply = kernel.run("%%gpudebug\nint(np.ones(3).sum())")
    kernel.ok(f"{setting} = {usual!r}")
    assert (reply.status, reply.result, reply.displays) == ("ok", "3", [])
    assert "runs untraced" in reply.stderr and "set GPUDEBUG_CACHE_DIR" in reply.stderr


def test_reloading_and_unloading(kernel):
    hooks = "[len(h) for s in [get_ipython()] for h in (s.input_transformers_cleanup, s.ast_transformers, *s.events.callbacks.values())]"  # noqa: E501
    before = kernel.eval(hooks)
    kernel.ok("%reload_ext gpudebug\n%reload_ext gpudebug")
    assert kernel.eval(hooks) == before
    assert kernel.ok("%%trace_alloc\nx = np.empty(8)").text.count("Traced: ") == 1
    kernel.ok("%unload_ext gpudebug")
    try:
        assert "not found" in kernel.run("%%trace_alloc\n1").error
    finally:
        kernel.ok("%load_ext gpudebug")


@pytest.mark.parametrize("keys", ["{}", "\x1b[200~{}\x1b[201~\r\r"], ids=["typed", "pasted"])
def test_a_terminal_gets_text(tmp_path, keys):
    terminal = pexpect.spawn(
        sys.executable,
        ["-m", "IPython", "--no-banner", "--ext", "gpudebug"],
        env={
            **os.environ,
            "IPYTHONDIR": str(tmp_path),
            "TERM": "xterm",
            "PROMPT_TOOLKIT_NO_CPR": "1",
        },
        encoding="utf-8",
        timeout=60,
    )
    try:
        terminal.expect_exact("In [")
        cell = "%%trace_alloc\rimport numpy; x = numpy.empty(1 << 20, 'u1')\r\r\r"
        terminal.send(keys.format(cell))
        terminal.expect_exact("host (NumPy): peak 1.0 MiB at In[1] line 2")
    finally:
        terminal.close(force=True)


@pytest.mark.parametrize("ending", ["", "\n", "\n\n\n"])
def test_an_earlier_cell_has_its_number_however_it_ends(kernel, ending):
    earlier = kernel.ok(f"%env GPUDEBUG_CACHE_DIR\ndef make():\n    return np.empty(99){ending}")
    kernel.ok("%%trace_alloc -q -o rec\nkept = make()")
    assert kernel.eval("rec.by_line().filename.tolist()") == [f"In[{earlier.count}]"]
