"""The time by the broker's clock, so that a worker's own, however wrong, changes nothing."""

import logging
import time
from contextlib import suppress

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, KafkaError, KafkaException, Message

from f3.processor.clock import Clock, correct_record_timestamps
from f3.processor.kafka import clients
from f3.processor.kafka.topics import Topics
from f3.processor.settings import Settings

PROBE_EVERY_SECONDS = 10.0

log = logging.getLogger("f3.worker")


class BrokerClock(Clock):
    """Hears the broker's time by writing to a topic whose records the broker stamps. Until then it has the given one.

    Only one thread may call `probe`.
    """

    def __init__(self, settings: Settings, own: Clock) -> None:
        self._own, self._topic = own, Topics(settings).clock
        self._producer = clients.producer(settings, defaults={"linger.ms": 0, "message.timeout.ms": 10_000})
        self._ahead_us = own.wall_us() - _steady_us()  # Of a clock that does not jump.
        self._probe_at = float("inf") if settings.embedded else 0.0
        self._is_unstamped = False

    def wall_us(self) -> int:
        return self._own.wall_us() if self._is_unstamped else _steady_us() + self._ahead_us

    def monotonic(self) -> float:
        return self._own.monotonic()

    def probe(self, timeout: float) -> None:
        """Asks for the time if that is due, and waits up to `timeout` for the answer."""
        if time.monotonic() < self._probe_at:
            return
        sent_us = _steady_us()

        def hear(error: KafkaError | None, record: Message) -> None:
            kind, stamp_ms = record.timestamp()
            if error is None and kind == TIMESTAMP_LOG_APPEND_TIME:
                # It was stamped between the request and the reply. The clock moves only if it disagrees with that.
                self._ahead_us = max(
                    min(self._ahead_us, (stamp_ms + 1) * 1000 - sent_us), stamp_ms * 1000 - _steady_us()
                )
                correct_record_timestamps(self.wall_us())
            if error is None:
                if kind != TIMESTAMP_LOG_APPEND_TIME and not self._is_unstamped:
                    log.warning(
                        "topic %r lacks message.timestamp.type=LogAppendTime, so this worker goes by its machine's "
                        "clock; keep that right, as with NTP",
                        self._topic,
                    )
                self._is_unstamped = kind != TIMESTAMP_LOG_APPEND_TIME
                self._probe_at = time.monotonic() + PROBE_EVERY_SECONDS

        with suppress(KafkaException, BufferError):
            self._producer.produce(self._topic, b"", b"clock", partition=0, on_delivery=hear)
            self._producer.flush(timeout)


def _steady_us() -> int:
    return time.monotonic_ns() // 1000
