"""Explains why memory ran out or piles up, from the checks stored in a recording."""
