"""How the timeline and its picture name workers and their memory."""

from gpudebug.analysis.timeline.chart import Chart
from gpudebug.analysis.timeline.scopes import scopes
from gpudebug.store.trace import Trace
from gpudebug.units import format_bytes, format_bytes_since


def worker_name(name: str) -> str:
    """A worker's name for display.

    A local cluster only numbers its workers, and the process that made the recording has no name.
    """
    return f"worker {name}" if name.isdigit() else name or "client"


def scope_titles(trace: Trace) -> dict[str, str]:
    """The title of each scope, by its label. Outside a cluster the two are the same."""
    known = scopes(trace)
    titles = {scope.label: scope.label for scope in known}
    if any(scope.space.get("worker") for scope in known):
        for scope in known:
            if (worker := scope.space.get("worker")) is not None:
                memory = scope.label.removeprefix(f"{worker} · ")
                titles[scope.label] = f"{worker_name(worker)} · {memory}"
    return titles


def peak_label(chart: Chart) -> str:
    return f"peak {format_bytes_since(chart.peak_bytes, int(chart.banding.start_bytes.sum()))}"


def process_label(chart: Chart) -> str:
    offset = chart.process_offset_bytes
    return f"process, drawn {format_bytes(offset)} lower" if offset else "process"
