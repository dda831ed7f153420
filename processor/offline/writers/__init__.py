"""Turns vectors into rows, and writes rows to files."""
