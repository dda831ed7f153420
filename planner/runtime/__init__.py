"""Runs batches of events through a plan. Imports `state`, `simd` and `compile`."""
