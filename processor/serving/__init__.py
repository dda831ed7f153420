"""Answers requests for features, in process and over HTTP. Stands on `task`, and writes nothing to the journal."""
