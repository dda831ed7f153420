"""Tells a source topic from an earlier one of the same name, whose offsets mean nothing in it."""

import logging
import time
from collections.abc import Collection

from confluent_kafka.admin import AdminClient

from f3.artifacts.errors import F3Error
from f3.processor.journal.records import Identity
from f3.processor.kafka.topic_ids import Described, describe
from f3.processor.settings import Settings
from f3.processor.task.progress import Progress

# Messages do not say which topic they came from, so one that is replaced and refilled within this may be misread.
TRUSTED_SECONDS = 0.5

log = logging.getLogger("f3.worker")


class SourceIds:
    """The cluster's recent word on the sources. For one thread, which it holds up while it asks."""

    def __init__(self, settings: Settings, admin: AdminClient) -> None:
        self._settings, self._admin = settings, admin
        self._topics: frozenset[str] = frozenset()
        self._found: dict[str, Described] = {}
        self._trusted_until = 0.0
        self._announced: set[Identity] = set()

    def follow(self, topics: Collection[str]) -> None:
        if self._topics != set(topics):
            self._topics = frozenset(topics)
            self.doubt()

    def doubt(self) -> None:
        self._trusted_until = 0.0

    def _recent(self) -> dict[str, Described]:
        if time.monotonic() >= self._trusted_until:
            self._found = describe(self._admin, self._settings, self._topics)
            self._trusted_until = time.monotonic() + TRUSTED_SECONDS
        return self._found

    def confirms(self, topic: str, id: str) -> bool:
        found = self._recent().get(topic)
        return found is not None and found.id in (id, "")

    def partitions(self, topic: str) -> int:
        return self._found[topic].partitions if topic in self._found else 0

    def news(self, progress: Progress) -> list[Identity]:
        """What the journal has yet to be told, each once. Raises F3Error for a topic that has been replaced."""
        news = []
        for topic, (id, partitions) in self._recent().items():
            if not id or id in progress.topic_ids.get(topic, ()):  # A broker that lags may still give a former id.
                continue
            identity = Identity(topic=topic, id=id, replaces=progress.topic_id(topic), partitions=partitions)
            if identity not in self._announced:
                if identity.replaces:
                    self._face_replacement(topic)
                self._announced.add(identity)
                news.append(identity)
        return news

    def _face_replacement(self, topic: str) -> None:
        loss = f"topic {topic!r} was deleted and created again, so any events that f3 had not read from it are gone"
        if not self._settings.skip_missing_events:
            raise F3Error(f"{loss}; start with --skip-missing-events to go on from the new topic's first event")
        log.error("%s; going on from the new topic's first event", loss)
