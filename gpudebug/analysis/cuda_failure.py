"""The CUDA error that the recorded code met, and the kernel that caused it."""

import re
from typing import Any

from gpudebug.analysis.diagnosis.errors import is_out_of_memory, library_words
from gpudebug.analysis.findings import Finding, Kind, Severity
from gpudebug.analysis.memory.lines import source_line
from gpudebug.analysis.overview import shorten_source
from gpudebug.cuda_errors import STICKY, Sticky, sticky_in
from gpudebug.store.calls import Call, read_calls
from gpudebug.store.tables.endings import CUDA_FAULTS
from gpudebug.store.trace import Trace
from gpudebug.units import format_line

# Libraries wrap CUDA's errors in types of their own, but pass on the name of the status
# (cudaErrorIllegalAddress, CUDA_ERROR_LAUNCH_FAILED, CUBLAS_STATUS_...) or say "CUDA error".
_CUDA_ERROR = re.compile(r"\bcudaError[A-Z]|\bCUDA_ERROR_|\bCU[A-Z]+_STATUS_|\bCUDA error\b")
# Unless it is sticky, a status that CUDA has a name for is about the call that returned it.
_NAMED_STATUS = re.compile(r"\b(cudaError(?!Unknown)[A-Z]|CUDA_ERROR_(?!UNKNOWN))")
_BLOCKING = "run it in a new process with CUDA_LAUNCH_BLOCKING=1, to stop at the cause"


def findings(trace: Trace) -> list[Finding]:
    faults = trace.table(CUDA_FAULTS).to_dict("records") if CUDA_FAULTS.name in trace.tables else []
    raised = _where_raised(trace, after_fault=bool(faults))
    if not faults or not (sticky := STICKY.get(faults[0]["code"])):
        return [raised] if raised else []
    if faults[0]["kernel"]:
        return [_kernel_fault(trace, faults[0], sticky, raised)]
    if raised:
        return [raised]
    return [
        Finding(
            Severity.ERROR,
            Kind.CUDA_ERROR,
            f"A kernel {sticky.deed}: CUDA {sticky}.",
            ["It is not known which kernel, or whether it was launched before this recording."],
            next_step=_BLOCKING,
        )
    ]


def is_cuda_error(error: dict[str, Any]) -> bool:
    return bool(_CUDA_ERROR.search(library_words(error))) and not is_out_of_memory(error)


def _kernel_fault(
    trace: Trace, fault: dict[Any, Any], sticky: Sticky, raised: Finding | None
) -> Finding:
    filename, lineno = fault["filename"], fault["lineno"]
    source = shorten_source(source_line(trace, filename, lineno))
    details = [f"    {source}"] if source else []
    if raised is None:
        details.append("No traced call raised the error, but CUDA has failed for that process.")
    elif raised.filename and (raised.filename, raised.lineno) != (filename, lineno):
        details.append(
            f"The code met the error only at {format_line(raised.filename, raised.lineno)}."
        )
    return Finding(
        Severity.ERROR,
        Kind.CUDA_ERROR,
        f"Kernel `{fault['kernel']}` on {format_line(filename, lineno)} {sticky.deed}: "
        f"CUDA {sticky}.",
        details,
        next_step="check the kernel's indices and arguments, and restart Python to use CUDA again",
        filename=filename,
        lineno=lineno,
        op=fault["kernel"],
        call_id=fault["call_id"],
    )


def _where_raised(trace: Trace, after_fault: bool) -> Finding | None:
    """The first traced call that met a kernel's fault, or else the CUDA error that ended it all."""
    for call, text in _failed_calls(trace) if after_fault else ():
        if sticky_in(text):
            return _raised(_first_line(text), call.site.filename, call.site.lineno, call.id)
    error = trace.meta.get("cuda_error") or trace.meta.get("error") or {}
    if not is_cuda_error(error):
        return None
    message = _first_line(error.get("message", ""))
    ids = [call.id for call, text in _failed_calls(trace) if _first_line(text) == message]
    place = error.get("filename", ""), error.get("lineno", 0)
    return _raised(message, *place, ids[-1] if ids else None)


def _raised(message: str, filename: str, lineno: int, call_id: int | None) -> Finding:
    at = f" at {format_line(filename, lineno)}" if filename else ""
    may_be_late = sticky_in(message) or not _NAMED_STATUS.search(message)
    return Finding(
        Severity.ERROR,
        Kind.CUDA_ERROR,
        f"A CUDA error was raised{at}: {message}",
        ["Kernels run asynchronously, so the cause may be an earlier line."] if may_be_late else [],
        next_step=_BLOCKING if may_be_late else "",
        filename=filename,
        lineno=lineno,
        call_id=call_id,
    )


def _failed_calls(trace: Trace) -> list[tuple[Call, str]]:
    return [(call, call.raised.message) for call in read_calls(trace).calls if call.raised]


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:200]
