"""Keyed logs of events, and the ids that have been seen. Imports `simd` and `compile`."""
