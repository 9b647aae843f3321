"""Compares the tensors of two runs, and tells rounding from a bug."""

from gpudebug.analysis.tensors.compare.summary import describe, differs
from gpudebug.analysis.tensors.compare.table import compare_tensors

__all__ = ["compare_tensors", "describe", "differs"]
