"""Decodes messages into typed columns, and encodes vectors as records. Imports `kafka`."""
