"""From the bytes that a recording keeps to arrays: dtypes, device layouts and views."""
