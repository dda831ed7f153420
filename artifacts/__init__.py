"""Features and models as data. Imports no numba and no other part of f3."""
