import itertools

from playwright.sync_api import expect

BLOW_UP = """%%trace_tensors -o rec --keep-all
x = np.linspace(-1, 2, 2 * 600 * 700, dtype=np.float16).reshape(2, 600, 700)
x[1, 411, 523] = 9
for step in range(9):
    x = x * np.float16(3)
y = x - x
"""


def test_a_blow_up_from_the_plot_to_the_value(lab):
    lab.execute("import numpy as np; np.seterr(all='ignore')")
    output = lab.run(BLOW_UP)
    lab.open_tab(output, "Tensors")
    inspector, plot = output.locator(".gd-tensor-view"), output.get_by_label("Magnitude plot")
    picked = inspector.locator(".gd-picked")

    # It opens on the overflow, with the window on its first index.
    expect(inspector).to_contain_text("output x of x * np.float16(3)")
    expect(picked).to_have_text("inf")
    expect(inspector.get_by_label("Index on axis 1")).to_have_value("411")
    expect(plot).to_contain_text("float16 overflows at 65504")
    expect(plot.locator(".gd-nonfinite")).to_have_count(2)
    expect(inspector.locator(".gd-ring")).to_have_count(1)
    lab.screenshot("tensors", output)

    plot.locator(".gd-nonfinite").last.click()
    expect(inspector).to_contain_text("output y of x - x")
    expect(picked).to_have_text("NaN")
    output.get_by_role("button", name="First NaN or inf").click()
    expect(inspector).to_contain_text("output x of x * np.float16(3)")
    expect(picked).to_have_text("inf")
    expect(inspector.locator(".gd-bars > i")).to_have_count(48)
    heat_map = inspector.get_by_label("Heat map")
    pixel = "canvas => [...canvas.getContext('2d').getImageData(174, 82, 1, 1).data]"
    assert heat_map.evaluate(pixel) == [20, 20, 20, 255]

    heat_map.click(position={"x": 0, "y": 0})
    expect(picked).not_to_have_text("inf")
    inspector.locator(".gd-ring").click()
    expect(picked).to_have_text("inf")

    inspector.get_by_label("Index on axis 0").fill("0")
    inspector.get_by_label("Index on axis 0").press("Enter")
    expect(inspector.locator(".gd-ring")).to_have_count(0)
    inspector.get_by_label("Row axis").select_option("0")
    expect(heat_map).to_have_attribute("height", "2")
    expect(inspector.locator(".gd-values tbody tr")).to_have_count(2)
    expect(inspector.locator(".gd-values .gd-alarm")).to_have_text("inf")

    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    lab.page.mouse.move(box["x"] + 60, box["y"] + 50)
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    lab.page.mouse.up()
    expect(plot.locator(".gd-nonfinite")).to_have_count(0)
    output.locator(".gd-magnitudes").get_by_text("Show all").click()
    expect(plot.locator(".gd-nonfinite")).to_have_count(2)


def test_the_table_of_a_loaded_dump_sorts_and_filters(lab):
    lab.execute(
        "import numpy as np, gpudebug\n"
        "np.savez('dump.npz', **{'<b>bold': np.arange(12).reshape(3, 4), 'text': ['a'],"
        " 'mask': [0, -np.inf, 2, np.nan], 'scale': 1e6})"
    )
    output = lab.run("gpudebug.load('dump.npz').show()")
    lab.open_tab(output, "Tensors")
    inspector = output.locator(".gd-tensor-view")
    rows = output.locator("tbody tr:visible").filter(has_text="output 0")
    expect(rows).to_have_count(4)

    output.get_by_role("columnheader", name="Max").click()
    expect(rows.first).to_contain_text("scale")
    rows.filter(has_text="<b>bold").click()
    expect(inspector).to_contain_text("output 0 of <b>bold")
    expect(inspector.locator(".gd-values td").last).to_have_text("11")
    rows.filter(has_text="text").click()
    expect(inspector).to_contain_text("not numbers")

    output.locator("select:visible", has_text="All tensors").select_option(label="With NaN or inf")
    expect(rows).to_have_count(1)
    output.get_by_role("button", name="First NaN or inf").click()
    expect(inspector.locator(".gd-values td")).to_have_text(["0", "-inf", "2", "NaN"])
    lab.set_theme("Dark")
    lab.screenshot("tensors-dark", output)
    lab.set_theme("Light")


def test_a_tables_tensors_have_the_users_names_and_labels(lab):
    lab.execute(
        "import numpy as np, pandas as pd; days = pd.date_range('2020', periods=3000)\n"
        "sales = pd.DataFrame({'north': 2.0, '<b>south': 1.0}, days); sales.iloc[2500, 1] = -1"
    )
    output = lab.run("%%trace_tensors\nfor _ in range(4): twice = sales * 2\nlogs = np.log(twice)")
    inspector = output.locator(".gd-tensor-view")
    expect(inspector).to_contain_text("output logs of np.log(twice)")
    expect(output.locator(".gd-grid tbody tr:visible")).to_have_count(8)
    expect(inspector.get_by_label("Labels")).to_have_text("at index=2026-11-05, column='<b>south'")
    expect(inspector.locator(".gd-values thead")).to_contain_text("'<b>south'")
    lab.screenshot("tensors-labelled", output)
    inspector.get_by_role("button", name="input twice").click()
    expect(inspector.locator(".gd-picked")).to_have_text("-2")
    expect(inspector.get_by_label("Labels")).to_contain_text("2026-11-05")
    inspector.get_by_label("Index on axis 0").fill("7")
    inspector.get_by_label("Index on axis 0").press("Enter")
    expect(inspector.get_by_label("Labels")).to_have_text("at index[7], column='<b>south'")


def test_the_tables_fit_their_width_with_long_names(lab):
    lab.execute("import numpy as np, scipy.ndimage; measurements = np.random.rand(1500, 1500)")
    output = lab.run(
        "%%gpudebug\nsmoothed_measurements = scipy.ndimage.gaussian_filter(measurements, 2.0)\n"
        "logarithms = np.log(smoothed_measurements - measurements.mean(axis=0, keepdims=True))"
    )
    lab.open_tab(output, "Timeline")
    output.locator(".gd-chart").press("p")
    for width, (tab, heading) in itertools.product(
        (1200, 620), [("Timeline", "Lifetime"), ("Tensors", "Where")]
    ):
        lab.page.set_viewport_size({"width": width, "height": 1400})
        lab.open_tab(output, tab)
        grid = output.locator(".gd-grid:visible", has_text=heading)
        assert grid.evaluate("grid => grid.scrollWidth - grid.clientWidth") == 0, (width, tab)
