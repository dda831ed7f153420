"""A catalogue that follows the artifact topic."""

import time
from collections.abc import Iterable
from typing import Self

from confluent_kafka import Message

from f3.artifacts.catalogue.artifact import pinned_name
from f3.artifacts.catalogue.catalogue import Catalogue
from f3.artifacts.gc_pause import gc_paused
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.clock import now_ms
from f3.processor.kafka.reading import Follower, read_all
from f3.processor.kafka.topics import MissingTopic, Topics
from f3.processor.settings import Settings

# A header on the records of a publish that has models left in the queue. It lists the new ones, with commas between.
MODELS_TO_COME = "f3-models-to-come"
LINGER_SECONDS = 0.25  # Waiting a moment for those models spares a worker a whole plan.
ANNOUNCEMENT_SECONDS = 10.0  # A model that is rejected never comes.


class CatalogueFollower:
    """Holds every committed record below `offset`. For one thread. Raises MissingTopic if there is none."""

    def __init__(self, settings: Settings) -> None:
        self.catalogue = Catalogue()
        self.offsets: dict[str, int] = {}  # Of each key's last record.
        self._announced: dict[str, float] = {}  # When each model is no longer expected, by the monotonic clock.
        self._follower = Follower(settings, Topics(settings).artifacts)

    @property
    def offset(self) -> int:
        """It can rise with no new record, past a transaction's marker."""
        return self._follower.position

    @property
    def models_to_come(self) -> frozenset[str]:
        """New models that were published with what has been read, and are likely to be released in a moment."""
        now = time.monotonic()
        self._announced = {name: until for name, until in self._announced.items() if now < until}
        return frozenset(self._announced)

    def poll(self, timeout: float = 0.0) -> list[str]:
        """Waits for a record, applies all that are at hand, and returns their keys."""
        keys: list[str] = []
        records = self._follower.poll(timeout)
        linger_until = time.monotonic() + LINGER_SECONDS
        while records:
            keys += self._apply(records)
            more_follows = MODELS_TO_COME in dict(records[-1].headers() or ())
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
                self._note_announcement(key, record)
        return keys

    def _note_announcement(self, key: str, record: Message) -> None:
        if now_ms() - record.timestamp()[1] < 1000 * ANNOUNCEMENT_SECONDS:
            names = dict(record.headers() or ()).get(MODELS_TO_COME)
            if names and isinstance(names, bytes):
                until = time.monotonic() + ANNOUNCEMENT_SECONDS
                self._announced |= dict.fromkeys(names.decode(errors="replace").split(","), until)
        if key.startswith("model/"):
            self._announced.pop(pinned_name(key.removeprefix("model/")), None)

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
