"""Asks Kafka which of a publish's topics are missing, or lost their start before any worker read them."""

from collections.abc import Iterable
from contextlib import closing, suppress

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import OffsetSpec

from f3.artifacts.errors import F3Error
from f3.processor.kafka import clients
from f3.processor.kafka.offsets import REQUEST_SECONDS, find_offsets
from f3.processor.kafka.topics import Topics, partition_count
from f3.processor.settings import Settings


def incomplete_topics(settings: Settings, topics: Iterable[str]) -> dict[str, dict[int, int]]:
    """The first offset of each partition, by topic; none for a missing one. Leaves out those that it may not see."""
    found, admin = {}, clients.admin(settings)
    for topic in () if settings.embedded else topics:
        with suppress(F3Error, KafkaException):
            partitions = range(partition_count(admin, settings, topic))
            starts = find_offsets(admin, settings, topic, partitions, OffsetSpec.earliest()) if partitions else {}
            if not starts or (any(starts.values()) and not _was_read(settings, topic, partitions)):
                found[topic] = starts
    return found


def _was_read(settings: Settings, topic: str, partitions: range) -> bool:
    with closing(clients.consumer(settings, {"group.id": Topics(settings).group("ingest")})) as consumer:
        read = consumer.committed([TopicPartition(topic, partition) for partition in partitions], REQUEST_SECONDS)
    return any(partition.offset > 0 for partition in read)
