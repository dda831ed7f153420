"""Where a reader with start="latest" begins, and how its group remembers that."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from confluent_kafka import Consumer, KafkaException, TopicPartition

from f3.processor.kafka import clients
from f3.processor.kafka.retrying import attempts
from f3.processor.settings import Settings
from f3.processor.threads import Background

START = "f3.start"  # The metadata of a committed offset that is a starting point, and not a reader's progress.
LOOKUP_SECONDS = 5.0
WATCH_SECONDS = 0.05


def stable_end(consumer: Consumer, settings: Settings, topic: str, partition: int) -> int:
    """The partition's end or, if a transaction is open, that one's first offset. Raises F3Error."""
    for _ in attempts():
        try:
            offsets = consumer.get_watermark_offsets(TopicPartition(topic, partition), LOOKUP_SECONDS)
        except KafkaException as error:
            if clients.is_lasting(error.args[0]):
                raise clients.failure(settings, f"read topic {topic!r}", error) from None
            continue
        # A new leader may answer -1, which the client would take for the end as of its first fetch.
        if offsets is not None and offsets[1] >= 0:
            return offsets[1]
    raise clients.Unreachable(f"could not find the end of {topic!r} in time; check the brokers")


def commit_starts(consumer: Consumer, topic: str, starts: Mapping[int, int]) -> None:
    """Commits these offsets where the group has none, or only a later start.

    Otherwise a partition that moved before the first commit would start again at its new reader's later end.
    Kafka refuses this from outside a group that has members, so a reader tries again at each assignment.
    """
    with suppress(KafkaException):
        committed = consumer.committed([TopicPartition(topic, partition) for partition in starts], LOOKUP_SECONDS)
        due = [
            TopicPartition(topic, place.partition, starts[place.partition], START)
            for place in committed
            if not place.error
            and (place.offset < 0 or (place.metadata == START and place.offset > starts[place.partition]))
        ]
        if due:
            consumer.commit(offsets=due, asynchronous=False)


class TopicWatcher(Background):
    """Commits a reader's start as soon as the topic appears, even if the reader is not being read yet."""

    def __init__(self, count_partitions: Callable[[], int], commit: Callable[[int], None]) -> None:
        super().__init__()
        self._count_partitions, self._commit = count_partitions, commit

    def _run(self) -> None:
        while not self._stopping.wait(WATCH_SECONDS):
            if count := self._count_partitions():
                self._commit(count)
                return
