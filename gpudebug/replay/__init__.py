"""Turns a call log into a script or notebook, reduces it, and checks that it reproduces."""
