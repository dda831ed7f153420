"""Which release service works the queue, decided by a consumer group.

The group only saves work and tells publishers that someone is there. Safety rests on the catalogue writer's fence.
"""

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from f3.processor.kafka import clients
from f3.processor.kafka.topics import Topics, partition_count
from f3.processor.settings import Settings

GROUP = "releasers"
# The least session that brokers allow by default: publishers wait that long for a service that was killed.
ELECTION_DEFAULTS = {"session.timeout.ms": 6_000, "max.poll.interval.ms": 120_000}


def service_is_active(admin: AdminClient, settings: Settings) -> bool:
    """Whether some release service is in the group. Raises F3Error if the cluster cannot be reached."""
    if settings.embedded:  # It cannot describe groups.
        return False
    [reply] = admin.describe_consumer_groups([Topics(settings).group(GROUP)], request_timeout=2).values()
    try:
        return bool(reply.result().members)
    except KafkaException as error:
        if error.args[0].code() != KafkaError.GROUP_ID_NOT_FOUND:
            clients.check_connection(settings)
        return False  # A wrong guess costs only some repeated work.


class Election:
    """Whoever is given the first partition of the releases topic has won."""

    def __init__(self, settings: Settings) -> None:
        topics = Topics(settings)
        self._settings = settings
        self._consumer = clients.consumer(settings, {"group.id": topics.group(GROUP)}, defaults=ELECTION_DEFAULTS)
        self._partition = TopicPartition(topics.releases, 0)
        partition_count(self._consumer, settings, topics.releases)
        self._consumer.subscribe([topics.releases], on_assign=self._on_assign)

    def is_won(self) -> bool:
        message = self._consumer.poll(0)
        if message is not None and (error := message.error()) and clients.is_denied(error):
            raise clients.failure(self._settings, "join the release services' group", error)
        return self._partition in self._consumer.assignment()

    def close(self) -> None:
        self._consumer.close()

    def _on_assign(self, _: object, partitions: list[TopicPartition]) -> None:
        self._consumer.assign(partitions)
        self._consumer.pause(partitions)  # The catalogue writer does the reading.
