"""A catalogue that follows the artifact topic."""

import time
from collections.abc import Iterable
from typing import Self

from confluent_kafka import Message

from f3.artifacts.catalogue.catalogue import Catalogue
from f3.artifacts.gc_pause import gc_paused
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.kafka.reading import Follower, read_all
from f3.processor.kafka.topics import MissingTopic, Topics
from f3.processor.settings import Settings

# A header on features whose model is next in the queue. Waiting a moment for it spares a worker a whole plan.
MODEL_FOLLOWS = "f3-model-follows"
LINGER_SECONDS = 0.25


class CatalogueFollower:
    """Holds every committed record below `offset`. For one thread. Raises MissingTopic if there is none."""

    def __init__(self, settings: Settings) -> None:
        self.catalogue = Catalogue()
        self.offsets: dict[str, int] = {}  # Of each key's last record.
        self._follower = Follower(settings, Topics(settings).artifacts)

    @property
    def offset(self) -> int:
        """It can rise with no new record, past a transaction's marker."""
        return self._follower.position

    def poll(self, timeout: float = 0.0) -> list[str]:
        """Waits for a record, applies all that are at hand, and returns their keys."""
        keys: list[str] = []
        records = self._follower.poll(timeout)
        linger_until = time.monotonic() + LINGER_SECONDS
        while records:
            keys += self._apply(records)
            more_follows = MODEL_FOLLOWS in dict(records[-1].headers() or ())
            records = self._follower.poll(0)
            while more_follows and not records and time.monotonic() < linger_until:
                records = self._follower.poll(0.005)
        return keys

    def catch_up(self, end: int | None = None) -> list[str]:
        """Applies every record below `end` (by default, all written so far), and returns their keys."""
        return self._apply(self._follower.catch_up(end))

    def _apply(self, records: Iterable[Message]) -> list[str]:
        keys = []
        with gc_paused():
            for record in records:
                self.catalogue.apply(record.key(), record.value())
                keys.append(key := (record.key() or b"").decode(errors="replace"))
                self.offsets[key] = record.offset() or 0
        return keys

    def close(self) -> None:
        self._follower.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def read_catalogue(settings: Settings) -> Catalogue:
    """Everything released so far. Empty in a deployment that has no topics yet."""
    try:
        with CatalogueFollower(settings) as follower:
            follower.catch_up()
            return follower.catalogue
    except MissingTopic:
        return Catalogue()


def read_registration(settings: Settings, topic: str) -> SourceSpec | None:
    """How a topic is declared, if it is. Quick, as it parses no artifact."""
    catalogue, key = Catalogue(), f"source/{topic}".encode()
    for record in read_all(settings, Topics(settings).artifacts):
        if record.key() == key:
            catalogue.apply(key, record.value())
    return catalogue.registered.get(topic)
