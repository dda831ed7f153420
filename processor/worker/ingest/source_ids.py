"""Tells a source topic from an earlier one of the same name, whose offsets mean nothing in it."""

import logging
import time
from collections.abc import Collection
from contextlib import suppress

from confluent_kafka.admin import AdminClient

from f3.processor.journal.records import Identity
from f3.processor.kafka.clients import Unreachable
from f3.processor.kafka.topic_ids import Described, TopicLookup
from f3.processor.kafka.topics import is_compacted
from f3.processor.settings import Settings
from f3.processor.task.progress import Progress

# Messages do not say which topic they came from, so one that is replaced and refilled within this may be misread.
TRUSTED_SECONDS = 0.5

log = logging.getLogger("f3.worker")


class SourceIds:
    """The ids that the cluster has recently given for the source topics. For one thread.

    It asks again before an answer expires. So its thread waits only after `doubt`, or when the cluster is too slow
    to answer in time: no message may be accepted on an expired answer.
    """

    def __init__(self, settings: Settings, admin: AdminClient) -> None:
        self._settings, self._admin = settings, admin
        self._topics: frozenset[str] = frozenset()
        self._found: dict[str, Described] = {}
        self._trusted_until = 0.0
        self._lookup: TopicLookup | None = None
        self._announced: set[Identity] = set()
        self.replaced: dict[str, str] = {}  # Why each topic that has been replaced is not being read.

    def follow(self, topics: Collection[str]) -> None:
        if self._topics != set(topics):
            self._topics = frozenset(topics)
            self.doubt()

    def doubt(self) -> None:
        """Makes the next answer come from a request that is sent after this call."""
        self._trusted_until, self._lookup = 0.0, None

    def _recent(self) -> dict[str, Described]:
        if self._lookup and self._lookup.is_done:
            # From when it was asked, since the reply may have lain here for any length of time.
            self._found, self._trusted_until = self._lookup.result(), self._lookup.asked_at + TRUSTED_SECONDS
            self._lookup = None
        left = self._trusted_until - time.monotonic()
        if left <= 0:
            self._found, self._lookup = TopicLookup(self._admin, self._settings, self._topics).result(), None
            self._trusted_until = time.monotonic() + TRUSTED_SECONDS
        elif left < TRUSTED_SECONDS / 2 and self._lookup is None:
            self._lookup = TopicLookup(self._admin, self._settings, self._topics)
        return self._found

    def confirms(self, topic: str, id: str) -> bool:
        found = self._recent().get(topic)
        return found is not None and found.id in (id, "")

    def partitions(self, topic: str) -> int:
        return self._found[topic].partitions if topic in self._found else 0

    def news(self, progress: Progress) -> list[Identity]:
        """Returns the topic ids that the journal lacks, each once. That of a replaced topic needs the user's leave."""
        news, self.replaced = [], {}
        for topic, (id, partitions) in self._recent().items():
            if not id or id in progress.topic_ids.get(topic, ()):  # A broker that lags may still give a former id.
                continue
            replaces = progress.topic_id(topic)
            identity = Identity(
                topic=topic, id=id, replaces=replaces, partitions=partitions, may_have_lost=bool(replaces)
            )
            loss = f"topic {topic!r} was deleted and created again, so any events that f3 had not read from it are gone"
            if replaces and not self._settings.skip_missing_events:
                self.replaced[topic] = (
                    f"{loss}; start a worker with --skip-missing-events to go on from its first event"
                )
            elif identity not in self._announced:
                if replaces:
                    log.error("%s; going on from the new topic's first event", loss)
                with suppress(Unreachable):  # Then it is asked again.
                    news.append(identity.model_copy(update={"is_compacted": is_compacted(self._settings, topic)}))
                    self._announced.add(identity)
        return news
