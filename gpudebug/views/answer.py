"""Which tab holds the answer that a report leads with."""

from gpudebug.analysis.findings import Kind, Severity
from gpudebug.analysis.report import report
from gpudebug.store.trace import Trace

_ANSWERED_IN = {
    "Training": (Kind.NAN, Kind.INF),
    "Tensors": (Kind.NAN, Kind.INF, Kind.INTEGER_OVERFLOW, Kind.LOSSY_CAST, Kind.DEVICE_OVERFLOW),
    "Segments": (Kind.FRAGMENTATION,),
    "Vitals": (Kind.THROTTLING, Kind.LOW_MEMORY),
    "Logs": (Kind.LOGS,),
    "Calls": (Kind.CUDA_ERROR,),
}


def answering_tabs(trace: Trace) -> list[str]:
    """The best comes first. With none, the first tab serves."""
    leading = [each.kind for each in report(trace).alerts[:1] if each.severity <= Severity.WARNING]
    return [title for title, kinds in _ANSWERED_IN.items() if set(leading) & set(kinds)]
