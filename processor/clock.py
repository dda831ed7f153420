"""Where a process reads the time."""

import time


class Clock:
    """The machine's time. A worker can be given a subclass, such as one that a test sets. For any thread."""

    def wall_us(self) -> int:
        """Microseconds since the epoch. It can jump either way."""
        return time.time_ns() // 1000

    def monotonic(self) -> float:
        """Seconds since some moment. It never goes back, so it is for measuring how long things take."""
        return time.monotonic()


SYSTEM_CLOCK = Clock()


def now_ms() -> int:
    """The machine's milliseconds since the epoch, which is what Kafka's client stamps records with."""
    return SYSTEM_CLOCK.wall_us() // 1000
