"""Asks the cluster for the ids of topics, which tell a topic from an earlier one of the same name."""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient

from f3.processor.kafka import clients
from f3.processor.kafka.retrying import attempts
from f3.processor.kafka.topics import partition_count
from f3.processor.settings import Settings

REQUEST_SECONDS = 2.0


class Described(NamedTuple):
    id: str  # Empty if the cluster gives its topics none.
    partitions: int


class TopicLookup:
    """One request for the ids of some topics. Making it does not wait for the reply."""

    def __init__(self, admin: AdminClient, settings: Settings, topics: Collection[str]) -> None:
        self.asked_at = time.monotonic()
        self._assumed = dict.fromkeys(topics if settings.embedded else (), Described("", 0))
        self._replies = {}
        if topics and not settings.embedded:  # The embedded cluster never answers.
            self._replies = admin.describe_topics(TopicCollection(list(topics)), request_timeout=REQUEST_SECONDS)

    @property
    def is_done(self) -> bool:
        return all(reply.done() for reply in self._replies.values())

    def result(self) -> dict[str, Described]:
        """Waits for the reply. Leaves out a topic that is missing or forbidden, and all if the cluster is silent."""
        found = dict(self._assumed)
        for topic, reply in self._replies.items():
            with suppress(KafkaException):
                id = (description := reply.result()).topic_id
                is_null = not (id.get_most_significant_bits() or id.get_least_significant_bits())
                found[topic] = Described("" if is_null else str(id), len(description.partitions))
        return found


def id_of(settings: Settings, topic: str) -> str:
    """The id of a topic that exists, though some broker may have yet to hear of it. Raises Unreachable."""
    admin = clients.admin(settings)
    for _ in attempts():
        if found := TopicLookup(admin, settings, [topic]).result():
            return found[topic].id
        partition_count(admin, settings, topic)  # Each reply names the broker to ask next.
    raise clients.Unreachable(f"Kafka does not describe topic {topic!r}; check the brokers")
