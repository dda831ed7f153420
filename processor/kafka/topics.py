"""The topics and groups that f3 owns: their names, and the settings that keep their data safe."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic

from f3.artifacts.errors import F3Error
from f3.processor.kafka import clients
from f3.processor.kafka.clients import FRAMING_BYTES, MAX_MESSAGE_BYTES, MAX_VECTOR_BYTES
from f3.processor.kafka.retrying import ADMIN_TIMEOUT_SECONDS, attempts
from f3.processor.settings import Settings

MODEL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,127}")

# "latest": each key's last record, for ever. "all": every record, until f3 trims it.
# "recent": every record, for as long as the cluster's operator likes.
Keeps = Literal["latest", "all", "recent"]
CONFIGS: dict[Keeps, dict[str, str]] = {
    # Only closed segments are compacted, and every process reads these topics from the start.
    "latest": {"cleanup.policy": "compact", "segment.ms": "600000", "segment.bytes": str(64 << 20)},
    "all": {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"},
    "recent": {"cleanup.policy": "delete"},
}


class MissingTopic(F3Error):
    """The topic does not exist. To some callers that is the same as an empty one."""


@dataclass(frozen=True, slots=True)
class Needs:
    """What f3 asks of one topic."""

    keeps: Keeps
    partitions: int = 1
    ordered: bool = True  # Its records need one order, so it cannot have more partitions.
    message_bytes: int = MAX_MESSAGE_BYTES + FRAMING_BYTES
    timestamps: Literal["CreateTime", "LogAppendTime"] = "CreateTime"

    def config(self) -> dict[str, str]:
        safe = {"max.message.bytes": str(self.message_bytes), "unclean.leader.election.enable": "false"}
        return CONFIGS[self.keeps] | safe | {"message.timestamp.type": self.timestamps}

    def complaint(self, partitions: int, config: Mapping[str, str]) -> str | None:
        """Why a topic like this would lose data, and how to mend it."""
        policies = {policy.strip() for policy in config["cleanup.policy"].split(",")}
        if self.ordered and partitions != 1:
            return f"it has {partitions} partitions, so its records have no one order; create it with 1"
        if self.keeps != "latest" and "compact" in policies:
            return "compaction would drop its records; set cleanup.policy=delete"
        if self.keeps != "recent" and "delete" in policies:
            for limit in ("retention.ms", "retention.bytes"):
                if int(config[limit]) >= 0:
                    mend = "cleanup.policy=compact" if self.keeps == "latest" else f"{limit}=-1"
                    return f"{limit}={config[limit]} would delete records that f3 needs; set {mend}"
        if int(config["max.message.bytes"]) < self.message_bytes:
            return f"it would refuse f3's largest records; set max.message.bytes={self.message_bytes} or more"
        if config.get("unclean.leader.election.enable") == "true":
            return "a failover could drop written records; set unclean.leader.election.enable=false"
        if not self.ordered and config.get("message.timestamp.type") == "LogAppendTime":  # Workers' transactions.
            return "a worker could not find its aborted records by their times; set message.timestamp.type=CreateTime"
        return None


class Topics:
    """The names in one namespace. Write to the single-partition topics with `partition=0`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._prefix = prefix = f"{settings.namespace}."
        self.artifacts = prefix + "artifacts"
        self.releases = prefix + "releases"
        self.layouts = prefix + "layouts"
        self.status = prefix + "status"
        self.base = prefix + "base"
        self.journal = prefix + "journal"
        self.shards = prefix + "shards"
        self.clock = prefix + "clock"
        self.late = prefix + "late"
        self.dead_letters = prefix + "dead-letters"
        compacted = (self.artifacts, self.releases, self.layouts, self.status, self.base)
        self._needs = dict.fromkeys(compacted, Needs("latest")) | {
            self.journal: Needs("all"),
            self.shards: Needs("latest", settings.shards, ordered=False, message_bytes=MAX_VECTOR_BYTES),
            self.clock: Needs("latest", message_bytes=MAX_VECTOR_BYTES, timestamps="LogAppendTime"),
            self.late: Needs("recent", ordered=False),
            self.dead_letters: Needs("recent", ordered=False),
        }

    def vectors(self, model: str) -> str:
        if not MODEL_NAME.fullmatch(model):
            raise F3Error(
                f"{model[:140]!r} is not a model's name; use up to 128 letters, digits, _ and -, "
                "starting with a letter or _"
            )
        return f"{self._prefix}vectors.{model}"

    def group(self, role: str) -> str:
        """The name of a consumer group or transactional id, so that one prefixed ACL covers them all."""
        return self._prefix + role

    def ensure(self, *names: str) -> dict[str, int]:
        """Creates those of f3's topics that are missing and checks the rest. Returns their partition counts.

        With no names, covers all but the vector topics. Raises F3Error for a topic that would lose data.
        """
        vectors = Needs("recent", self._settings.vector_partitions, False, MAX_VECTOR_BYTES + FRAMING_BYTES)
        wanted = {name: self._needs.get(name, vectors) for name in names or self._needs}
        admin = clients.admin(self._settings)
        new_topics = [NewTopic(name, needs.partitions, config=needs.config()) for name, needs in wanted.items()]
        counts = _create_missing(admin, self._settings, new_topics)
        if not self._settings.embedded:
            for name, config in _configs(admin, self._settings, wanted).items():
                if complaint := wanted[name].complaint(counts[name], config):
                    raise F3Error(f"cannot use topic {name!r}: {complaint}")
        return counts


def create_topic(settings: Settings, name: str, partitions: int = -1, config: Mapping[str, str] = {}) -> int:
    """Creates a topic of the user's unless it exists, and returns its partition count.

    What is not given follows the cluster's defaults.
    """
    topic = NewTopic(name, partitions, config=dict(config))
    return _create_missing(clients.admin(settings), settings, [topic])[name]


def is_compacted(settings: Settings, topic: str) -> bool:
    """False if the cluster will not say. Raises Unreachable."""
    try:
        return (
            not settings.embedded
            and "compact" in _configs(clients.admin(settings), settings, [topic])[topic]["cleanup.policy"]
        )
    except clients.Unreachable:
        raise
    except F3Error:
        return False


def partition_count(client: Consumer | Producer | AdminClient, settings: Settings, topic: str) -> int:
    """0 if the topic does not exist. Raises F3Error if the cluster will not say."""
    found = clients.metadata(client, settings, topic).topics[topic]
    if found.error is None:
        return len(found.partitions)
    if found.error.code() in (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.LEADER_NOT_AVAILABLE):
        return 0
    raise clients.failure(settings, f"look up topic {topic!r}", found.error)


def _create_missing(admin: AdminClient, settings: Settings, topics: list[NewTopic]) -> dict[str, int]:
    counts = {topic.topic: partition_count(admin, settings, topic.topic) for topic in topics}
    missing = [topic for topic in topics if not counts[topic.topic]]
    if missing and not settings.embedded:
        for name, creation in admin.create_topics(missing, request_timeout=ADMIN_TIMEOUT_SECONDS).items():
            try:
                creation.result()
            except KafkaException as error:
                if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:  # Another process was quicker.
                    raise clients.failure(settings, f"create topic {name!r}", error) from None
    return {name: count or _await_topic(admin, settings, name) for name, count in counts.items()}


def _await_topic(admin: AdminClient, settings: Settings, name: str) -> int:
    """A new topic's partition count. Brokers hear of the topic a moment after the controller has answered."""
    for _ in attempts(pause_seconds=0.005):
        if count := partition_count(admin, settings, name):
            return count
    raise clients.Unreachable(f"topic {name!r} was created but has not appeared; check the brokers")


def _configs(admin: AdminClient, settings: Settings, names: Iterable[str]) -> dict[str, dict[str, str]]:
    configs: dict[str, dict[str, str]] = {}
    for _ in attempts():
        resources = [ConfigResource(ResourceType.TOPIC, name) for name in names if name not in configs]
        failure = None
        for resource, reply in admin.describe_configs(resources, request_timeout=ADMIN_TIMEOUT_SECONDS).items():
            try:
                configs[resource.name] = {name: entry.value for name, entry in reply.result().items()}
            except KafkaException as error:
                failure = clients.failure(settings, f"describe topic {resource.name!r}", error)
                # The broker that was asked may be one that has yet to hear of a new topic.
                if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise failure from None
        if failure is None:
            return configs
    assert failure is not None
    raise failure
