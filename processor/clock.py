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


# The machine's clock is left alone if it is this close to the broker's.
TOLERATED_ERROR_MS = 1000
_correction_ms = 0  # One for the process, as the machine's clock is.


def now_ms() -> int:
    """Milliseconds since the epoch, as this process stamps its records."""
    return SYSTEM_CLOCK.wall_us() // 1000 + _correction_ms


def record_timestamp() -> int:
    """For `produce`. It is 0, which leaves the stamping to Kafka's client, unless the machine's clock is wrong.

    A broker refuses a record from the future, and deletes one from the past too soon.
    """
    return _correction_ms and now_ms()


def correct_record_timestamps(broker_us: int) -> None:
    global _correction_ms
    error_ms = (broker_us - SYSTEM_CLOCK.wall_us()) // 1000
    if abs(error_ms - _correction_ms) > TOLERATED_ERROR_MS:
        _correction_ms = error_ms if abs(error_ms) > TOLERATED_ERROR_MS else 0
