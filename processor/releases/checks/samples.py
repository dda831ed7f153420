"""Recent real events, from the tail of a source topic."""

import time
from collections.abc import Mapping
from contextlib import closing

from confluent_kafka import KafkaError, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec

from f3.artifacts.errors import F3Error
from f3.processor.kafka import clients
from f3.processor.kafka.offsets import find_offsets
from f3.processor.kafka.reading import take
from f3.processor.kafka.topics import partition_count
from f3.processor.settings import Settings

MAX_SAMPLE_BYTES = 128 << 20
MAX_READ_SECONDS = 20.0


class TopicTails:
    """Reads each topic once, so that all the checks of one batch see the same events."""

    def __init__(self, settings: Settings, count: int) -> None:
        self._settings, self._count = settings, count
        self._read: dict[str, list[Message]] = {}

    def of(self, topic: str) -> list[Message]:
        """About the last `count` committed messages; none if the topic does not exist.

        Raises Unreachable if the whole cluster is away, and another F3Error if this topic cannot be read.
        """
        if topic not in self._read:
            try:
                spans = self._spans(topic)
                self._read[topic] = self._messages(topic, spans) if spans else []
            except clients.Unreachable as error:
                clients.check_connection(self._settings)
                raise F3Error(str(error)) from None  # One sick topic must not hold up releases on the others.
        return self._read[topic]

    def _spans(self, topic: str) -> dict[int, range]:
        admin = clients.admin(self._settings)
        partitions = range(partition_count(admin, self._settings, topic))
        firsts = find_offsets(admin, self._settings, topic, partitions, OffsetSpec.earliest())
        ends = find_offsets(admin, self._settings, topic, partitions, OffsetSpec.latest())
        shares = _shares({partition: ends[partition] - firsts[partition] for partition in partitions}, self._count)
        return {partition: range(ends[partition] - share, ends[partition]) for partition, share in shares.items()}

    def _messages(self, topic: str, spans: dict[int, range]) -> list[Message]:
        messages: list[Message] = []
        unfinished, size, deadline = set(spans), 0, time.monotonic() + MAX_READ_SECONDS
        with closing(clients.consumer(self._settings, {"enable.partition.eof": True})) as consumer:
            partition_count(consumer, self._settings, topic)  # Finds the leaders, or `assign` waits for a timer.
            consumer.assign([TopicPartition(topic, partition, span.start) for partition, span in spans.items()])
            while unfinished and size < MAX_SAMPLE_BYTES:
                if time.monotonic() > deadline:
                    raise clients.Unreachable(f"could not read recent events of {topic!r} in time; check the brokers")
                for message in take(consumer, 1000, 0.1):
                    partition, offset, error = message.partition() or 0, message.offset() or 0, message.error()
                    if error is None and offset in spans[partition]:
                        messages.append(message)
                        size += len(message)
                    if error is not None and clients.is_lasting(error):
                        raise clients.failure(self._settings, f"read topic {topic!r}", error)
                    if error.code() == KafkaError._PARTITION_EOF if error else offset >= spans[partition][-1]:
                        unfinished.discard(partition)
        return sorted(messages, key=Message.partition)  # type: ignore[arg-type]


def _shares(sizes: Mapping[int, int], count: int) -> dict[int, int]:
    """Splits `count` evenly over the partitions. Large ones make up for what small ones lack."""
    shares = {}
    for done, partition in enumerate(sorted(sizes, key=sizes.__getitem__)):
        if share := min(sizes[partition], -(-count // (len(sizes) - done))):
            shares[partition] = share
            count -= share
    return shares
