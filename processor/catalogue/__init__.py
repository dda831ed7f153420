"""Reads the artifact topic, and reads and writes the layout topic. Imports `kafka`, and no numba."""
