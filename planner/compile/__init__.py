"""Compiles the graphs of a feature set into one flat plan. Imports no numba and no other folder of the planner."""
