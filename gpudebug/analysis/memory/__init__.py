"""Pairs allocations with frees, and adds them up by memory space, line and worker."""
