import io
import json
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from gpudebug.analysis.timeline.chart import Chart
from gpudebug.analysis.timeline.scopes import find_scope
from gpudebug.errors import UsageError
from gpudebug.recording import Recording
from gpudebug.store.tables.logs import LOGS
from gpudebug.store.tables.memory import STACKS
from gpudebug.views.listing import listing
from gpudebug.views.palette import FAILURE_COLOUR, band_colour
from gpudebug.views.picture import picture
from tests.support.large_traces import random_trace
from tests.support.traces import make_trace
from tests.support.transfer_traces import transfer_trace

EVENTS = [("+", 1, 2 << 20, 1), ("+", 2, 1 << 20, 2), ("!", 0, 1 << 40, 2), ("-", 1, 0, 1)]


def texts(figure):
    [ax] = figure.axes
    labels = [ax.get_title("left"), ax.get_xlabel(), ax.get_ylabel()]
    return labels + [text.get_text() for text in (*ax.texts, *ax.get_legend().get_texts())]


def test_the_figure_has_units_a_legend_the_peak_and_failures():
    assert texts(Recording(make_trace(EVENTS)).plot()) == [
        *["cuda:0 · cupy", "time (ms)", "live (MiB)", "peak 3.0 MiB"],
        *["In[1] line 2", "In[1] line 1", "failed allocation"],
    ]


def test_options_choose_the_axis_the_bands_the_blocks_and_the_axes():
    figure = Figure()
    options = {"x": "event", "by": "size", "least_bytes": "2 MiB", "device": "cuda:0"}
    assert Recording(make_trace(EVENTS)).plot(ax=figure.add_subplot(), **options) is figure
    assert {"event", "peak 2.0 MiB", "1 MiB to 4 MiB"} <= set(texts(figure))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"colour": "red"}, "no option 'colour'"), ({"by": "x"}, "by='x'"), ({"x": "y"}, "x='y'")],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        Recording(make_trace(EVENTS)).plot(**options)


def test_a_file_name_is_not_read_as_mathematics_or_as_a_hidden_label():
    frame = {"caller_id": -1, "filename": r"_a$\bad{$.py", "lineno": 1, "user": True}
    trace = make_trace(EVENTS[:1], tables={STACKS.name: STACKS.build([frame])})
    figure = Recording(trace).plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert r"_a$\bad{$.py line 1" in texts(figure)


def test_the_picture_is_small_keeps_a_spike_and_ignores_the_users_style():
    trace = random_trace(100_000, spike=True)
    chart = Chart(trace, find_scope(trace))
    with matplotlib.rc_context({"figure.facecolor": "black", "text.usetex": True}):
        png = picture(chart)
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB")) / 255
    [spike] = [band for band in chart.bands if band.label == "In[1] line 20"]
    coloured = np.abs(pixels - to_rgb(band_colour(spike))).max(axis=2) < 0.35
    assert coloured.sum(axis=0).max() > len(pixels) / 2
    assert pixels[0, 0].tolist() == [1, 1, 1]
    assert len(png) < 40_000


def test_log_records_have_marks_in_the_figure_and_the_picture():
    rows = [{"level": "INFO", "time_ns": 500_000}, {"level": "ERROR", "time_ns": 2_000_000}]
    calm = make_trace(EVENTS[:2], duration_ns=3_000_000)
    logged = make_trace(EVENTS[:2], duration_ns=3_000_000, tables={LOGS.name: LOGS.build(rows)})
    assert texts(Recording(logged).plot())[-2:] == ["log record", "logged warning or error"]
    red = np.round(255 * np.array(to_rgb(FAILURE_COLOUR)))
    for trace in (calm, logged):
        drawn = Image.open(io.BytesIO(picture(Chart(trace, find_scope(trace))))).convert("RGB")
        assert (np.array(drawn)[42, 100:995] == red).all(axis=1).any() == (trace is logged)


def test_plotting_does_not_import_pyplot():
    code = (
        "import sys; from gpudebug.views.plot import plot; from tests.support.traces import *\n"
        f"plot(make_trace({EVENTS}))._repr_png_(); assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_transfers_have_a_lane_for_each_kind():
    series = [([1], "to_host", 3000, 8, 0.1), ([2], "wait", 1, 0, 5)]
    [ax] = Recording(transfer_trace("x.get()\nwait()", *series)).plot().axes
    texts = [text.get_text() for text in ax.texts]
    assert texts[-2:] == ["to host: 3,000, longest at line 1", "waits: 1, longest at line 2"]


def test_a_small_rise_on_much_older_memory_shows_in_the_peak():
    trace = make_trace([("+", 1, 34 << 20, 1), ("-", 9, 1 << 31, 1)])
    assert "peak 2.0 GiB (+34.0 MiB)" in texts(Recording(trace).plot())


def test_the_listing_of_another_file_is_plain_json():
    frame = {"caller_id": -1, "filename": "model.py", "lineno": 7, "user": True}
    trace = make_trace(EVENTS[:1], tables={STACKS.name: STACKS.build([frame])})
    chart = Chart(trace, find_scope(trace))
    [section] = [s for s in json.loads(json.dumps(listing(chart))) if s["filename"] == "model.py"]
    assert [row["lineno"] for row in section["rows"]] == [7]
