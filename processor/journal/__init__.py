"""The one log that orders a deployment's events and plans. Imports `codecs` and `kafka`."""
