"""Vectorised building blocks: intrinsics, hashing and the interpreter of a plan's steps. Imports `compile`."""
