"""The loop for Kafka requests that can fail for a moment, such as while a partition's leader changes."""

import time
from collections.abc import Callable, Iterator

ADMIN_TIMEOUT_SECONDS = 30


def attempts(
    seconds: float = ADMIN_TIMEOUT_SECONDS,
    *,
    pause_seconds: float = 0.01,
    giving_up: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """Yields at once, and again after each pause, until `seconds` have passed or `giving_up()` is true.

    The caller leaves the loop when its request succeeds. So what follows the loop handles having run out of time.
    """
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() <= deadline and not giving_up():
        time.sleep(pause_seconds)
        yield
