"""Traces NaN and inf to the call that produced them."""

from gpudebug.analysis.tensors.nonfinite.answer import coverage, findings, first_nonfinite

__all__ = ["coverage", "findings", "first_nonfinite"]
