"""Reads files and dataframes a chunk at a time. Imports `codecs`."""
