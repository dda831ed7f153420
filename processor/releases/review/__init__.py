"""Decides what a release would change, from the catalogue alone. Needs no broker."""
