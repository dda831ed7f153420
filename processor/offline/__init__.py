"""Computes the same vectors from files and dataframes, and sends or loads files. Imports `task` and all below it."""
