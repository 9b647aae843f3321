"""Decodes a stored call log."""

from gpudebug.store.calls.records import CallLog
from gpudebug.store.trace import Trace


def has_calls(trace: Trace) -> bool:
    return "calls.log" in trace.blobs


def read_calls(trace: Trace) -> CallLog:
    return CallLog()
