"""The compiled fast path for JSON messages. Imports `codecs.events`."""
