"""Notes what PyTorch's blocks are for. Only `probe` may be imported before torch is."""
