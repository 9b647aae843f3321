"""Traces NaN and inf to the call that produced them."""

from gpudebug.analysis.tensors.nonfinite.answer import findings, first_nonfinite

__all__ = ["findings", "first_nonfinite"]
