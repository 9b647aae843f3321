from playwright.sync_api import expect

CELL = """%%trace_api
def smooth(x):
    return (x[1:] + x[:-1]) / 2
signal = np.ones(1 << 16)
for step in range(40):
    signal = smooth(signal)
label = np.array("<img src=x onerror=alert(1)>")
np.linalg.inv(signal[:4].reshape(2, 2))
"""


def test_calls_are_browsed_and_exported(lab):
    lab.execute("import numpy as np")
    output = lab.run(CELL)
    lab.open_tab(output, "Calls")
    row = output.locator("tr[aria-selected=true]:visible")
    line = output.locator(".gd-line[aria-current]")
    expect(row).to_contain_text("LinAlgError")
    expect(line).to_contain_text("np.linalg.inv(")
    expect(output.get_by_label("Replay code")).to_contain_text("<img src=x onerror=alert(1)>")
    lab.screenshot("calls", output)

    output.locator(".gd-search:visible").fill("np.ones")
    output.locator("tbody tr:visible", has_text="np.ones").click()
    expect(line).to_have_text("signal = np.ones(65536)")
    output.locator(".gd-line[data-call='2']").click()
    expect(row).to_contain_text("signal[:-1]")

    output.get_by_role("combobox").last.select_option(label="What the selected call needs")
    output.get_by_role("button", name="Export replay").click()
    status = output.get_by_role("status").last
    expect(status).to_contain_text("Verified. The same results", timeout=60_000)
    assert "signal[:-1]" in (lab.folder / "replay.ipynb").read_text()
    lab.screenshot("calls-exported", output)
