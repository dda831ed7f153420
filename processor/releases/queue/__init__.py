"""The queue of release requests, and the one writer that may take from it. Imports `review`."""
