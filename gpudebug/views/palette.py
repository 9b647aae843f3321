"""Band colours that read on white and on black. Red is kept for failures."""

from gpudebug.analysis.timeline.bands import Band

_KEYS = ("#4c8fe8", "#f4a142", "#3cb68d", "#a57de6", "#e6c848", "#45bcd8", "#e583b4", "#95b94e")
_REST = {"older": "#8d97a5", "other": "#b8a793", "folded": "#c3c8d0"}
FAILURE_COLOUR = "#e5383f"
TRANSFER_COLOURS = {"to_host": "#d9730d", "to_device": "#1d9a8a", "wait": "#8a63d2"}


def band_colour(band: Band) -> str:
    return _REST.get(band.kind) or _KEYS[band.colour]
