"""`f3.Reader`, which consumes a model's vectors. Imports `catalogue`, `codecs.vectors` and `kafka`, and no numba."""
