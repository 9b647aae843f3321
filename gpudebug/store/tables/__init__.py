"""The schema of each table, a module per subject."""
