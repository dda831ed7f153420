"""Keeps Python's cycle collector from rescanning graphs while they are built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turns the cycle collector off for the block, unless it is off already. Safe from any thread.

    Nodes and artifacts hold no cycles, yet collecting takes a third of the time of making 20,000.
    """
    if not gc.isenabled():
        # No `disable` here: the thread that paused it may resume it at any moment, and nobody would undo ours.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
