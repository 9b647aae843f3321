"""What a recording does not show. A comparison of two runs names this beside its answer."""

from gpudebug.analysis import overview
from gpudebug.analysis.findings import Kind
from gpudebug.analysis.memory.remainder import grown_devices
from gpudebug.analysis.tensors.statistics import is_numeric
from gpudebug.store.calls import Object, read_calls, refs
from gpudebug.store.calls.summary import summarize_calls
from gpudebug.store.tables.tensors import TENSORS, tensor_listing
from gpudebug.store.tensors.dtypes import parse_dtype
from gpudebug.store.trace import Trace
from gpudebug.units import format_count

MAX_KINDS_NAMED = 5
_GAPS = (Kind.NOT_CHECKED, Kind.LOST_DATA, Kind.INTERNAL_ERROR)
_HOLD_NO_RESULTS = {"random", "cuda"}  # subpackages: generators, streams and kernels


def gaps(trace: Trace) -> list[str]:
    """A sentence for each thing that the report of this run says was lost or not looked at."""
    findings = [*overview.losses(trace), *overview.coverage(trace)]
    found = [finding.headline for finding in findings if finding.kind in _GAPS]
    found += [
        f"Memory that is not traced grew on {device}." for device in sorted(grown_devices(trace))
    ]
    if trace.meta.get("status") == "unfinished":
        found.append("The recording did not finish.")
    if (summary := summarize_calls(trace)) and summary.stopped:
        calls = format_count(summary.calls, "call")
        found.append(f"Tracing stopped after {calls}: {summary.stopped}.")
    return found


def unmeasured_results(trace: Trace) -> list[str]:
    """A sentence on the results of calls that have no row among the tensors, if there are any."""
    if TENSORS.name not in trace.tables:
        return []
    log = read_calls(trace)
    entered = (call.args[:1] for call in log.calls if call.target.name == "__enter__")
    managers = set(refs(list(entered)))  # such as `np.errstate(...)`
    rows = tensor_listing(trace)
    measured = set(rows.loc[rows["io"] == "output", "call_id"])  # such as a DataFrame's blocks
    results = (x for x in log.objects.values() if x.made_by >= 0 and x.id not in managers)
    results = (x for x in results if x.layout or x.made_by not in measured)
    kinds = list(dict.fromkeys(filter(None, map(_unmeasured_kind, results))))
    named = ", ".join(kinds[:MAX_KINDS_NAMED]) + (", ..." if kinds[MAX_KINDS_NAMED:] else "")
    return [f"Results that are not arrays of numbers have no statistics: {named}."] if kinds else []


def _unmeasured_kind(result: Object) -> str:
    if result.layout is None:
        return "" if _HOLD_NO_RESULTS & set(result.type.module.split(".")) else result.type.name
    name = result.layout.dtype_name
    try:
        return "" if is_numeric(parse_dtype(name)) else f"dtype {name}"
    except ValueError:
        return f"dtype {name}"
