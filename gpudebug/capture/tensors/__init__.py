"""Measures the tensors of each call, keeps some, and traces NaN and inf to their source."""
