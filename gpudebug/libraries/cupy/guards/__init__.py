"""The checks of `%%check_gpu` that change CuPy's memory: guard bands, and a fill for `empty`."""
