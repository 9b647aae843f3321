"""Live values: the registry that users write to, and the sampler of GPUs and the host."""
