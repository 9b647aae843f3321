"""`--against-numpy`: runs each CuPy call with NumPy or SciPy too, and compares the results."""
