"""Copies between the host and a GPU, and waits for a GPU."""
