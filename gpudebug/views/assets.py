"""The JavaScript and CSS that the widget and the HTML page share."""

from pathlib import Path

WEB = Path(__file__).parent / "web"
TIMELINE_SCRIPTS = [
    *["dom.js", "units.js", "table.js", "frames.js", "canvas.js", "paint.js", "pointer.js"],
    *["transfers.js", "chart.js", "details.js", "timeline.js"],
]
TRAINING_SCRIPTS = ["training_paint.js", "training.js"]  # after dom, units, frames and canvas
TIMELINE_STYLES = ["theme.css", "table.css", "timeline.css"]


def bundle(*files: str | Path) -> str:
    """These files as one text. A bare name is a file in `WEB`.

    There is no build step: the scripts of a bundle share one module scope, and each names at its
    top the files that it needs. Indentation goes, because every widget carries its own copy.
    """
    texts = [(WEB / file).read_text(encoding="utf-8") for file in files]
    lines = (line.strip() for text in texts for line in text.splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("//"))
