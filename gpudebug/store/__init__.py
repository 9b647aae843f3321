"""Table schemas and the on-disk format."""
