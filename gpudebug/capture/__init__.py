"""Records a running process."""
