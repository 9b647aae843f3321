"""Makes images/widget.png from the real widget in JupyterLab: `python -m docs.make_screenshot`."""

import tempfile
from pathlib import Path

from tests.support import jupyter_lab
from tests.support.chart_driver import ChartDriver

PICTURE = Path(__file__).parent / "images" / "widget.png"
SETUP = """
import numpy as np
noise = np.random.default_rng(0).standard_normal((512, 512))
"""
CELL = """%%gpudebug
field, frames = noise.copy(), []
for step in range(12):
    spectrum = np.fft.fft2(field)
    field = np.fft.ifft2(spectrum * 0.99).real
    frames.append(field[::8, ::8])  # a small view of a large array
    if step in (3, 8):
        spread = np.abs(frames[-1].reshape(-1, 1) - field[0]).mean()"""


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter_lab.chromium() as browser,
        jupyter_lab.start(browser, Path(folder), scale=2) as lab,
    ):
        lab.reset()
        lab.execute(SETUP)
        output = lab.run(CELL)
        chart = ChartDriver(lab.page, output)
        chart.hover(0.02, y=20)
        lab.page.add_style_tag(content=".jp-Cell, .jp-Cell * { outline: none !important }")
        app, report = (output.locator(c).bounding_box() for c in (".gd-app", ".gpudebug-report"))
        top, margin = report["y"], 4
        size = {"width": app["width"], "height": app["y"] + app["height"] - top}
        clip = {"x": app["x"] - margin, "y": top - margin}
        clip |= {name: length + 2 * margin for name, length in size.items()}
        lab.page.screenshot(path=PICTURE, clip=clip)


if __name__ == "__main__":
    main()
