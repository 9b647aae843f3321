"""What the checks of `%%check_gpu` share. The checks themselves lie with their libraries."""
