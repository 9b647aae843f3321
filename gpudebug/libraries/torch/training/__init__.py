"""Watches PyTorch training, step by step. Only `probe` may be imported before torch is."""
