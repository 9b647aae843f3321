"""The panel while its cell runs, and after its kernel has gone."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.chart_driver import ChartDriver

WAIT = "while not pathlib.Path({!r}).exists(): {}; time.sleep(0.4)"


@pytest.fixture(autouse=True)
def _imports(lab):
    for flag in lab.folder.glob("go-*"):
        flag.unlink()
    lab.execute("import gpudebug, os, pathlib, time, numpy as np")
    lab.execute("from IPython.display import clear_output")


@pytest.mark.parametrize(
    ("magic", "live", "final"),
    [("trace_alloc", ".gd-canvas", "peak 7.6 MiB"), ("vitals", ".gd-vital", "Vitals over")],
)
def test_it_survives_a_progress_loop(lab, magic, live, final):
    loop = WAIT.format("go-1", "clear_output(wait=True); print('turn', n := n + 1)")
    output = lab.run(f"%%{magic}\na, n = np.ones(10**6), 0\n{loop}", wait=False)
    expect(output).to_contain_text(re.compile(r"turn [5-9]"))
    expect(output.locator(live).first).to_be_visible()
    (lab.folder / "go-1").touch()
    lab.wait()
    expect(output).to_contain_text(final)
    assert len(re.findall("turn", output.locator(".jp-RenderedText").all_inner_texts()[0])) <= 1


@pytest.mark.parametrize(
    ("magic", "live"), [("trace_alloc", ".gd-canvas"), ("vitals", ".gd-vital")]
)
@pytest.mark.parametrize("show", ["print", "display"])
def test_progress_that_is_shown_before_the_clear_stays(lab, magic, live, show):
    loop = WAIT.format("go-1", f"{show}(f'turn {{(n := n + 1)}}'); clear_output(wait=True)")
    output = lab.run(f"%%{magic}\na, n = np.ones(10**6), 0\n{loop}", wait=False)
    expect(output).to_contain_text(re.compile(r"turn ([5-9]|\d\d)"))
    expect(output.locator(live).first).to_be_visible()
    (lab.folder / "go-1").touch()
    lab.wait()
    assert re.findall(r"turn (\d+)", output.inner_text()) == [str(lab.eval("n"))]
    assert lab.eval("'publish' not in vars(get_ipython().display_pub)")


def test_stopping_the_vitals_says_that_it_waits_for_the_cell(lab):
    panel = lab.run("%vitals")
    lab.run(WAIT.format("go-1", "0"), wait=False)
    panel.get_by_role("button", name="Stop").click()
    expect(panel).to_contain_text("Stops when the running cell has ended")
    (lab.folder / "go-1").touch()
    expect(panel).to_contain_text("Vitals over")


def test_a_submodule_chosen_while_it_runs_stays_and_the_wait_is_told(lab):
    cell = f"gpudebug.get_logger('model').warning('one')\n{WAIT.format('go-1', '0')}\n"
    cell += f"gpudebug.get_logger('data').warning('two')\n{WAIT.format('go-2', '0')}"
    output = lab.run(f"%%trace_alloc\na = np.ones(10**6)\n{cell}", wait=False)
    lab.open_tab(output, "Logs")
    menu = output.locator("select:visible").nth(1)
    menu.select_option(index=1)
    chosen = menu.locator(":checked").inner_text()
    output.locator(".gd-grid tbody tr:visible").first.click()
    expect(output.locator(".gd-status")).to_contain_text("Waiting for the running cell")
    lab.screenshot("running-waits", output)
    (lab.folder / "go-1").touch()
    expect(menu.locator("option")).to_have_count(3)
    (lab.folder / "go-2").touch()
    lab.wait()
    lab.open_tab(output, "Logs")
    expect(output.locator(".gd-grid tbody tr:visible")).to_have_text([re.compile("one")])
    expect(menu.locator(":checked")).to_have_text(chosen)
    expect(output.locator(".gd-status")).to_be_hidden()


def test_a_kernel_that_is_gone_is_said_to_be(lab):
    done = lab.run("%%trace_alloc\na = np.ones(10**6)")
    ChartDriver(lab.page, done).expect_label("at most")
    cell = f"%%trace_alloc\nb = np.ones(10**6)\n{WAIT.format('go-1', '0')}\nos._exit(1)"
    crashed = lab.run(cell, wait=False)
    expect(crashed.locator(".gd-live")).to_be_visible()
    (lab.folder / "go-1").touch()
    lab.page.get_by_role("button", name="Ok").click()
    for output in (done, crashed):
        expect(output.locator(".gd-status")).to_contain_text("The kernel is gone")
    expect(done.get_by_alt_text("peak 7.6 MiB")).to_be_visible()
    expect(done.locator(".gd-canvas")).to_be_hidden()
    expect(crashed.locator(".gd-canvas")).to_be_visible()
    expect(crashed.locator(".gd-live")).to_be_hidden()
    lab.screenshot("kernel-gone")
    lab.reopen()
    expect(crashed).to_have_text(re.compile("^This live panel ended"), use_inner_text=True)
