import re
from importlib.util import find_spec

import pytest
from playwright.sync_api import expect

MODEL = """\
import pathlib, time, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
"""
CELL = """\
%%trace_training
for step in range(40):
    gate = {10: "more-steps", 20: "last-steps"}.get(step)  # other tests share the folder
    while gate and not pathlib.Path(gate).exists():
        time.sleep(0.05)
    x = torch.randn(16, 4)
    if step == 30:
        model[2].bias.data.fill_(float("inf"))
    optimizer.zero_grad()
    (model(x) - x[:, :1]).pow(2).mean().backward()
    optimizer.step()
"""


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_it_grows_and_answers_clicks_while_the_cell_runs(lab):
    lab.execute(MODEL)
    output = lab.run(CELL, wait=False)
    heat, layer = output.locator(".gd-heat"), output.locator(".gd-layer b")
    expect(heat).to_have_accessible_name(re.compile(r"Gradients, 4 rows, steps 0 to [89],"))
    heat.click(position={"x": 400, "y": 9})
    expect(layer).to_have_text("0")
    expect(output.get_by_label("Curves of gradients: 0.weight, 0.bias")).to_be_visible()
    (lab.folder / "more-steps").touch()
    expect(heat).to_have_accessible_name(re.compile(r"steps 0 to 1[89],"))
    expect(output.locator(".gd-training .gd-live")).to_be_visible()
    lab.screenshot("training-live", output)
    (lab.folder / "last-steps").touch()
    lab.wait()
    expect(heat).to_have_accessible_name(re.compile("steps 0 to 39,.*inf at step 30"))
    expect(layer).to_have_text("0")

    heat.drag_to(heat, source_position={"x": 500, "y": 9}, target_position={"x": 900, "y": 9})
    expect(heat).to_have_accessible_name(re.compile(r"steps 1\d to 3\d,"))
    light = heat.evaluate("canvas => canvas.toDataURL()")
    lab.set_theme("Dark")
    lab.page.wait_for_function(
        "([canvas, light]) => canvas.toDataURL() !== light", arg=[heat.element_handle(), light]
    )
    lab.screenshot("training-dark", output)
    lab.page.set_viewport_size({"width": 520, "height": 1400})
    lab.page.wait_for_function(
        "app => app.scrollWidth <= app.clientWidth && app.clientWidth < 520",
        arg=output.locator(".gd-app").element_handle(),
    )
    lab.screenshot("training-narrow", output)

    expect(output.get_by_alt_text("inf at step 30")).to_be_attached()  # shown once reopened
