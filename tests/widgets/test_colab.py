"""What Colab's page needs from the kernel. `make test-matrix` runs it on Colab's versions."""

WIDGET = "application/vnd.jupyter.widget-view+json"

# The part of Colab's own package that anywidget uses.
COLAB = """
import sys, threading, types
output = sys.modules["google.colab.output"] = types.ModuleType("google.colab.output")
output._widgets, enabled_in = types.SimpleNamespace(_installed_url=None), []
def enable_custom_widget_manager():
    output._widgets._installed_url = "manager.js"
    enabled_in.append(threading.current_thread())
output.enable_custom_widget_manager = enable_custom_widget_manager

shown, publish = [], get_ipython().display_pub.publish
def spy(data, metadata=None, **options):
    shown.append((data, metadata))
    publish(data, metadata, **options)
get_ipython().display_pub.publish = spy
"""


def test_the_live_and_the_final_widget_name_colabs_manager(new_kernel):
    kernel = new_kernel()
    kernel.ok(COLAB)
    kernel.ok(
        "%%trace_alloc\nimport time, numpy\nkept = numpy.ones(1000)\n"
        "while not shown: time.sleep(0.05)"
    )
    assert kernel.eval("enabled_in == [threading.current_thread()]")
    marks = kernel.eval(f"[mark for data, mark in shown if {WIDGET!r} in data]")
    assert marks == 2 * [{WIDGET: {"colab": {"custom_widget_manager": {"url": "manager.js"}}}}]


def test_an_edited_cell_is_known_by_colabs_id_where_ipython_gives_none(kernel):
    run = """
shell = get_ipython()
shell.parent_header["metadata"]["colab"] = {{"cell_id": "abc"}}
info = shell.displayhook.exec_result.info
vars(info).pop("cell_id", None)
info.__class__ = type("InfoOfIPython7", (), {{}})
shell.run_cell_magic("trace_alloc", "-o rec", "kept = np.ones({})")
"""
    views = "{view._name for view in __import__('gpudebug.widgets.app').widgets.app._open_views}"
    kernel.ok(run.format(1000))
    first = kernel.eval(views)
    kernel.ok(run.format(2000))
    assert len(first - kernel.eval(views)) == 1
