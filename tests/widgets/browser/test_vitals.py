import re

from playwright.sync_api import expect

TRAINING = """\
import gpudebug, itertools, math, os, time
for step in itertools.takewhile(lambda _: not os.path.exists("enough"), itertools.count()):
    gpudebug.set_vital("Train", "step", step)
    gpudebug.set_vital("Train", "loss", math.exp(-step / 40) + 0.05 * math.sin(step))
    gpudebug.set_vital("Train", "phase", "<img src=x onerror=alert(1)>")
    time.sleep(0.02)
os.remove("enough")
"""
THREAD_IS_ALIVE = "'gpudebug-vitals' in [t.name for t in __import__('threading').enumerate()]"
RECORDS = """\
import gpudebug, numpy as np, time
gpudebug.set_log_level("DEBUG", "LOADER")
loader, model = gpudebug.get_logger("LOADER"), gpudebug.get_logger("MODEL")
for step in range(3):
    loader.debug("batch %d", step)
    gpudebug.set_vital("Train", "step", step)
    np.ones(1 << 20)
    time.sleep(0.05)
np.log(np.zeros(1))
model.error("<b>Loss</b> diverged\\nafter three steps")
"""


def card(output, label):
    return output.get_by_role("group", name=label, exact=True)


def expect_to_move(output):
    """While the cell runs: it ends only once the test has written a file."""
    step, curve = (
        card(output, "Train.step").locator("b"),
        card(output, "Train.loss").locator("path"),
    )
    for _ in range(2):
        value, drawn = step.inner_text(), curve.get_attribute("d")
        expect(step).not_to_have_text(value)
        expect(curve).not_to_have_attribute("d", drawn)


def end_training(lab):
    (lab.folder / "enough").touch()
    lab.wait()


def test_values_and_sparklines_move_while_the_cell_runs_and_stay_afterwards(lab):
    lab.execute(
        "import random; from tests.support.fake_nvml import Card, installed\n"
        "card = Card(used=31 << 30, utilization=lambda: random.randint(60, 99), clock_events=4)\n"
        "(pretend := installed(card)).__enter__()"
    )
    output = lab.run("%%vitals\n" + TRAINING, wait=False)
    expect_to_move(output)
    expect(card(output, "Train.phase")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(card(output, "memory")).to_contain_text("31.0 GiBof 80.0 GiB")
    lab.screenshot("vitals-live", output)
    end_training(lab)
    lab.execute("pretend.__exit__(None, None, None)")
    expect(output).to_contain_text("Vitals over")
    expect(card(output, "Train.step").locator("b")).to_have_text(str(lab.eval("step")))
    assert not lab.eval(THREAD_IS_ALIVE)
    lab.screenshot("vitals-ended", output)


def test_the_panel_follows_other_cells_and_its_thread_ends_with_it(lab):
    panel = lab.run("%vitals")
    lab.run(TRAINING, wait=False)
    expect_to_move(panel)
    end_training(lab)
    panel.get_by_role("button", name="Stop").click()
    expect(panel).to_contain_text("Vitals over")
    assert not lab.eval(THREAD_IS_ALIVE)

    expect(lab.run("%vitals")).to_contain_text("Live for")
    assert lab.eval(THREAD_IS_ALIVE)
    lab.page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    lab.wait_until(f"not ({THREAD_IS_ALIVE})")


def test_the_logs_tab_filters_and_shares_its_moment_with_the_vitals_tab(lab):
    output = lab.run("%%trace_alloc\n" + RECORDS)
    lab.open_tab(output, "Logs")
    level, submodule = (
        output.locator("select:visible", has_text=text) for text in ("All levels", "All submodules")
    )
    rows = output.locator("tbody tr:visible", has_text="In[")
    expect(rows).to_have_count(5)
    rows.last.click()
    expect(output.locator("pre.gd-code")).to_have_text("<b>Loss</b> diverged\nafter three steps")
    lab.screenshot("logs", output)
    level.select_option(label="WARNING and up")
    expect(rows).to_contain_text(["divide by zero", "diverged"])
    level.select_option(label="All levels")
    submodule.select_option(label="LOADER")
    expect(rows).to_have_count(3)
    output.get_by_placeholder("Filter by text").fill("BATCH 1")
    expect(rows).to_have_count(1)

    lab.open_tab(output, "Vitals")
    expect(card(output, "Train.step").locator("small")).to_contain_text("2 at ")
    picture = card(output, "Train.step").locator("svg")
    picture.click(position={"x": 0.5, "y": 5})
    expect(card(output, "Train.step").locator("small")).not_to_contain_text("2 at ")
    lab.screenshot("vitals-tab", output)
    lab.execute("gpudebug.set_log_level(None, 'LOADER')")


def test_an_old_vital_is_marked_and_a_reopened_panel_says_that_it_has_ended(lab):
    lab.run("%%vitals\nimport gpudebug; gpudebug.set_vital('Old', 'loss', 0.5)")
    panel = lab.run("%vitals")
    ended = panel.get_by_text("This live panel ended with its kernel")
    expect(card(panel, "Old.loss")).to_contain_text("set in an earlier cell")
    expect(card(panel, "CUDA.used")).not_to_contain_text("earlier")
    expect(ended).to_be_hidden()
    lab.screenshot("vitals-old")
    lab.execute("gpudebug.set_vital('Old', 'loss', 0.25)")
    expect(card(panel, "Old.loss")).not_to_contain_text("earlier")
    lab.reopen()
    expect(ended).to_have_css("opacity", "1")
    expect(panel).to_have_text(re.compile("^This live panel"), use_inner_text=True)
    lab.screenshot("vitals-reopened")
