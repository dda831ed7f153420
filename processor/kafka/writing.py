"""Writing a few records and knowing that they have arrived."""

import time
from collections.abc import Iterable
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from f3.processor.clock import record_timestamp
from f3.processor.kafka import clients
from f3.processor.settings import Settings

KeyValue = tuple[str | bytes | None, bytes | None]


def write(producer: Producer, settings: Settings, topic: str, records: Iterable[KeyValue]) -> int:
    """Appends to the topic's first partition, waits for the broker, and returns the offset after the last.

    Returns 0 for no records. Raises F3Error if any was refused or the broker went away; some may then
    have been written, and others may yet be if the producer lives on.
    """
    errors: list[KafkaError] = []
    end = 0

    def delivered(error: KafkaError | None, message: Message) -> None:
        nonlocal end
        if error is not None:
            errors.append(error)
        end = max(end, (message.offset() or 0) + 1)

    def drain() -> None:
        while producer.flush(settings.connect_timeout_seconds):
            clients.check_connection(settings)

    try:
        for key, value in records:
            try:
                producer.produce(topic, value, key, partition=0, on_delivery=delivered, timestamp=record_timestamp())
            except BufferError:
                drain()
                producer.produce(topic, value, key, partition=0, on_delivery=delivered, timestamp=record_timestamp())
        drain()
    except KafkaException as error:
        errors.append(error.args[0])
    if errors:
        raise clients.failure(settings, f"write to topic {topic!r}", errors[0])
    return end


def await_replies(producer: Producer, seconds: float) -> None:
    """Waits for the replies to what a failed transactional producer has sent.

    Call it before dropping the producer: librdkafka frees memory twice if a refusal comes during its shutdown.
    """
    deadline = time.monotonic() + seconds
    while len(producer) and time.monotonic() < deadline:
        with suppress(KafkaException):  # The failure again, which cuts the wait short.
            producer.flush(0.1)
