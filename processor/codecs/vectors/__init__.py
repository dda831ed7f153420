"""The bytes of a vector, as docs/vector-format.md specifies them. Imports no numba."""
