"""Statistics of tensors, the origin of NaN and inf, and the comparison of two runs."""
