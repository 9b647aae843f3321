"""What PyTorch's memory is for, and which layer it belongs to."""
