"""Artifacts, their versions and pins, and the set that is served together. Imports `graph`."""
