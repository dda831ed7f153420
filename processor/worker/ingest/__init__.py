"""Reads the worker's share of the source partitions, and writes it to the journal."""
