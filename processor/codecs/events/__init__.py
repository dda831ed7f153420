"""The rules that turn values into typed columns, whatever format they came in."""
