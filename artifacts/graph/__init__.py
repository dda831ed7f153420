"""Nodes, their operations, checks and ids, and the schema of a source. Imports neither `dsl` nor `catalogue`."""
