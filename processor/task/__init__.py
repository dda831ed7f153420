"""Follows the journal and keeps a plan's state warm, with no producer and no group. Imports `journal`."""
