"""What a traced cell and `rec.show()` leave in a notebook, in a real kernel."""

import nbclient
import nbconvert
import nbformat

from tests.support.kernel import ROOT

WIDGET = "application/vnd.jupyter.widget-view+json"
CELL = "%%trace_alloc -o rec\nprint('working')\nkept = np.ones(1 << 17)"
RESOURCES = (
    "(len(__import__('ipywidgets').Widget.widgets), __import__('threading').active_count(),"
    " len(__import__('os').listdir('/proc/self/fd')))"
)


def kinds(reply):
    names = {WIDGET: "widget", "image/png": "picture", "text/html": "report"}
    return [next((names[key] for key in names if key in shown), "") for shown in reply.displays]


def test_a_short_cell_gets_report_widget_and_picture_after_its_own_output(kernel):
    reply = kernel.ok(CELL)
    assert kinds(reply) == ["report", "widget", "picture"]
    assert reply.kinds.index("stream") < reply.kinds.index("display_data")
    assert "peak 1.0 MiB" in reply.displays[0]["text/plain"]
    assert reply.stderr == ""


def test_a_long_cell_shows_the_widget_early_without_recording_it(kernel):
    reply = kernel.ok(
        "%%trace_alloc -o rec\n"
        "import time; from gpudebug.widgets import app\n"
        "kept = np.empty(1 << 17); before = list(app._open_views)\n"
        "while app._open_views == before: time.sleep(0.05)\n"
        "time.sleep(0.5); print('done')"
    )
    assert reply.kinds.index("display_data") < reply.kinds.index("stream")
    assert kinds(reply) == ["", "", "report", "widget", "picture"]
    assert kernel.eval("rec.events['nbytes'].tolist()") == [1 << 20]


def test_show_displays_once_as_a_cells_last_value_and_again_later(kernel):
    kernel.ok(CELL.replace("-o", "-q -o"))
    reply = kernel.ok("view = rec.show(); view")
    assert (kinds(reply), reply.result) == (["report", "widget", "picture"], None)
    assert kinds(kernel.ok("view")) == ["widget", "picture"]
    assert kernel.eval("(len(view.selection), len(rec.selection))") == (0, 0)
    kernel.ok("view._tabs.timeline._handle({'brush': [0, 1e12]})")
    assert kernel.eval("int(rec.selection['nbytes'].max())") == 1 << 20


def test_running_a_cell_again_leaks_no_widgets_threads_or_files(kernel):
    def resources_after(runs):
        for run in range(runs):
            kernel.ok(f"{CELL}  # edit {run}", cell_id="traced")
        kernel.ok("rec.show()\nrec.show();", cell_id="shown")
        kernel.ok("import gc; gc.collect()")
        return kernel.eval(RESOURCES)

    first = resources_after(9)  # until the history of recordings is full
    assert all(now <= then for now, then in zip(resources_after(8), first, strict=True))


def test_only_so_many_widgets_stay_open(kernel):
    kernel.ok(CELL + "\nfrom gpudebug.widgets import app; app.MAX_OPEN_VIEWS = 2")
    try:
        kernel.ok("first = rec.show(); rec.show(); rec.show()")
        assert kernel.eval("(len(app._open_views), first in app._open_views)") == (
            2,
            False,
        )
    finally:
        kernel.ok("app.MAX_OPEN_VIEWS = 32")


def test_an_executed_notebook_and_its_html_keep_verdict_and_picture_in_200_kb(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    noisy = "\n".join(f"    held[i * {n} % 97] = np.empty(sizes[i] * {n})" for n in range(1, 13))
    cells = [
        "%load_ext gpudebug\nimport numpy as np\nheld = {}\n"
        "sizes = np.random.default_rng(0).integers(1, 9000, 3000).tolist()",
        f"%%trace_alloc\nfor i in range(3000):\n{noisy}",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook)
    assert notebook.metadata["widgets"]  # unlike JupyterLab, it saves the widget's state too
    assert len(nbformat.writes(notebook).encode()) < 200_000
    html, _ = nbconvert.HTMLExporter().from_notebook_node(notebook)
    assert "host (NumPy): peak" in html
    assert 'src="data:image/png;base64,' in html


def test_a_few_bytes_under_a_nan_get_no_picture(kernel):
    small, large = (
        kinds(kernel.ok(f"%%trace_tensors\nbad = np.log(-np.ones({size}))")) for size in (7, 10**7)
    )
    assert "picture" in large and "picture" not in small and "widget" in small
