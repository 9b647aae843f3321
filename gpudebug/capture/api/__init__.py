"""The API tracer: taps in the user's code, and the log that they write."""
