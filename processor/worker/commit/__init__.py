"""Writes vectors and side outputs in transactions, with the positions of the worker's shards."""
