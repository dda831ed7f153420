"""Lets a model stop, or fall behind, on a position of its own, and brings it back. May import commit/ and rollout/."""
