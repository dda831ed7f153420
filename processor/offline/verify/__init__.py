"""Checks served vectors against the journal, in its own order and in time order."""
