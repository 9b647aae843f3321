"""PyTorch's allocator history as our tables, for snapshot files and for running recordings."""
