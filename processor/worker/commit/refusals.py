"""Finds out which output topics make transactions fail, and whether one of them takes records again."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message

from f3.processor.clock import record_timestamp
from f3.processor.kafka import clients
from f3.processor.kafka.topics import Topics
from f3.processor.kafka.writing import await_replies
from f3.processor.settings import Settings

REQUEST_SECONDS = 3.0
# Errors that are about one topic or its records, and not about the transaction or the cluster.
REFUSALS = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_MSG,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
}


class DeliveryErrors:
    """A producer's `on_delivery`. Keeps the first telling error of each topic."""

    def __init__(self) -> None:
        self.by_topic: dict[str, KafkaError] = {}

    def __call__(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self.note(message.topic() or "", error)

    def note(self, topic: str, error: KafkaError) -> None:
        if error.code() in REFUSALS or error.code() == KafkaError._MSG_TIMED_OUT:
            self.by_topic.setdefault(topic, error)

    def take(self, settings: Settings) -> dict[str, str]:
        """Why, by topic. Nothing if the positions failed too: then the cluster is at fault."""
        errors, self.by_topic = self.by_topic, {}
        if Topics(settings).shards in errors:
            return {}
        return {
            topic: str(clients.failure(settings, f"write to topic {topic!r}", error)) for topic, error in errors.items()
        }


def unavailable(settings: Settings, topics: Collection[str]) -> dict[str, str]:
    """Why, for those of the topics that are gone or lack a leader. Nothing while the shards topic is so too."""
    try:
        found = clients.admin(settings).list_topics(timeout=1.0).topics
    except KafkaException:
        return {}
    reasons, shards = {}, Topics(settings).shards
    for topic in {*topics, shards}:
        if topic not in found:
            reasons[topic] = f"topic {topic!r} was deleted, or may not be described"
        elif leaderless := [number for number, partition in found[topic].partitions.items() if partition.leader < 0]:
            reasons[topic] = f"partition {min(leaderless)} of topic {topic!r} has no leader; check the brokers"
    return {} if shards in reasons else reasons


class Probe:
    """Offers records to one topic in a transaction of its own. It never commits, so no reader gets them."""

    def __init__(self, settings: Settings, worker_id: str, topic: str) -> None:
        self._settings, self._topic = settings, topic
        self._id = Topics(settings).group(f"probe.{worker_id}.{topic}")
        self.records: list[tuple[Any, ...]] = []

    def send(
        self, topic: str, payloads: Sequence[bytes], keys: Sequence[Any], partitions: Iterable[int], headers: Any = None
    ) -> None:
        """Only collects them, and ignores those of other topics."""
        if topic == self._topic:
            self.records += [(*record, headers) for record in zip(payloads, keys, partitions, strict=False)]

    def refusal(self) -> str | None:
        """Why the topic does not take the records, if it does not. Blocks for some seconds at most."""
        errors: list[KafkaError] = []
        fixed = {"transactional.id": self._id, "on_delivery": lambda error, _: errors.extend([error] if error else [])}
        producer = clients.producer(self._settings, fixed, defaults={"queue.buffering.max.messages": 0})
        try:
            producer.init_transactions(REQUEST_SECONDS)
            producer.begin_transaction()
            for payload, key, partition, headers in self.records:
                producer.produce(self._topic, payload, key, partition, timestamp=record_timestamp(), headers=headers)
            if producer.flush(REQUEST_SECONDS):
                errors.append(KafkaError(KafkaError._MSG_TIMED_OUT, "no answer; check its replicas and its ACLs"))
        except KafkaException as error:
            errors.append(error.args[0])
        with suppress(KafkaException):
            producer.abort_transaction(REQUEST_SECONDS)
        await_replies(producer, REQUEST_SECONDS)
        return str(clients.failure(self._settings, f"write to topic {self._topic!r}", errors[0])) if errors else None
