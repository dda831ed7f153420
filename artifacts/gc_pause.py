"""Keeps Python's cycle collector from rescanning graphs while they are built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Nodes and artifacts hold no cycles, yet collecting takes a third of the time of making 20,000."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
