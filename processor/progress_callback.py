"""How a long job tells its caller how far it has come."""

from collections.abc import Callable

Advance = Callable[[int], None]  # Told how much more has been done.


def unwatched(amount: int) -> None:
    """The Advance of a run without a progress bar."""
