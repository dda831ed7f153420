"""Recent real events, from the tail of a source topic."""

import time
from collections.abc import Mapping
from contextlib import closing

from confluent_kafka import KafkaError, Message, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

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
        self._whole: set[str] = set()

    def of(self, topic: str) -> list[Message]:
        """About the last `count` committed messages; none if the topic does not exist.

        Raises Unreachable if the whole cluster is away, and another F3Error if this topic cannot be read.
        """
        if topic not in self._read:
            try:
                self._read[topic] = self._read_tail(topic)
            except clients.Unreachable as error:
                clients.check_connection(self._settings)
                raise F3Error(str(error)) from None  # One sick topic must not hold up releases on the others.
        return self._read[topic]

    def is_whole(self, topic: str) -> bool:
        """Whether the tail has every message that the topic has."""
        self.of(topic)
        return topic in self._whole

    def _read_tail(self, topic: str) -> list[Message]:
        ranges = offset_ranges(clients.admin(self._settings), self._settings, topic)
        shares = _shares({partition: len(offsets) for partition, offsets in ranges.items()}, self._count)
        tails = {partition: ranges[partition][-share:] for partition, share in shares.items()}
        messages = read_ranges(self._settings, topic, tails) if tails else []
        if sum(map(len, ranges.values())) <= self._count and sum(map(len, messages)) < MAX_SAMPLE_BYTES:
            self._whole.add(topic)
        return messages


def offset_ranges(admin: AdminClient, settings: Settings, topic: str) -> dict[int, range]:
    """The offsets that each partition has. A missing topic has no partitions."""
    partitions = range(partition_count(admin, settings, topic))
    if not partitions:
        return {}
    firsts = find_offsets(admin, settings, topic, partitions, OffsetSpec.earliest())
    ends = find_offsets(admin, settings, topic, partitions, OffsetSpec.latest())
    return {partition: range(firsts[partition], ends[partition]) for partition in partitions}


def read_ranges(settings: Settings, topic: str, spans: Mapping[int, range]) -> list[Message]:
    """The committed messages at these offsets, by partition, up to MAX_SAMPLE_BYTES. No range may be empty."""
    messages: list[Message] = []
    unfinished, size, deadline = set(spans), 0, time.monotonic() + MAX_READ_SECONDS
    with closing(clients.consumer(settings, {"enable.partition.eof": True})) as consumer:
        partition_count(consumer, settings, topic)  # Finds the leaders, or `assign` waits for a timer.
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
                    raise clients.failure(settings, f"read topic {topic!r}", error)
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
