"""The one writer of the artifact topic, kept to one by Kafka's fencing.

All writers share a transactional id, so `hold` fences the previous writer and ends its open transaction. What is then
read is all there is, and a commit succeeds only if no other writer has called `hold` since.
"""

import logging
import random
import time
from collections.abc import Collection, Iterable
from typing import Any, Self

from confluent_kafka import KafkaError, KafkaException, Producer

from f3.processor.catalogue.follower import MODELS_TO_COME, CatalogueFollower
from f3.processor.kafka import clients
from f3.processor.kafka.retrying import ADMIN_TIMEOUT_SECONDS
from f3.processor.kafka.topics import Topics
from f3.processor.kafka.writing import await_replies
from f3.processor.releases.queue.queue import Queue
from f3.processor.releases.records import PRODUCER_DEFAULTS, KeyValue
from f3.processor.releases.review.live_catalogue import LiveCatalogue
from f3.processor.settings import Settings

# Another writer has come, or this one was away for so long that its transaction or id ran out.
FENCED = (
    KafkaError._FENCED,
    KafkaError.PRODUCER_FENCED,
    KafkaError.INVALID_PRODUCER_EPOCH,
    KafkaError.INVALID_PRODUCER_ID_MAPPING,
    KafkaError.INVALID_TXN_STATE,
    KafkaError.UNKNOWN_PRODUCER_ID,
)
MAX_FAILURES_IN_A_ROW = 30

# librdkafka logs a fence as critical, and here it is routine. What is not routine is raised.
_unheard = logging.getLogger("f3.releases.writer")
_unheard.disabled = True


class CatalogueWriter:
    """The catalogue and the queue, and the right to change them. For one thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._topics = settings, Topics(settings)
        self.artifacts = CatalogueFollower(settings)
        self.queue = Queue(settings)
        self._serving: LiveCatalogue | None = None
        self._producer: Producer | None = None
        self._failures = 0

    @property
    def serving(self) -> LiveCatalogue:
        self._serving = self._serving or LiveCatalogue(self.artifacts.catalogue)
        return self._serving

    @property
    def is_held(self) -> bool:
        """Whether this is the current writer, as far as it knows: it learns of a fence only when it commits."""
        return self._producer is not None

    def poll(self, timeout: float = 0.0) -> bool:
        """Waits for news of the queue. Returns whether it or the catalogue changed."""
        queued = self.queue.poll(timeout)
        return self._absorb(self.artifacts.poll()) or queued

    def catch_up(self) -> None:
        try:
            self.queue.catch_up()
            self._absorb(self.artifacts.catch_up())
        except BaseException:
            self._serving = self._producer = None  # Part of the news may be missing from what they rest on.
            raise

    def hold(self) -> None:
        """Becomes the current writer, unless it is already, and reads everything that earlier writers wrote."""
        while not self._producer:
            if self._failures:
                # At random, so that two writers do not go on fencing each other in step.
                time.sleep(random.uniform(0, min(0.02 * 2**self._failures, 2.0)))
            transactional = {"transactional.id": self._topics.group("releases"), "logger": _unheard}
            producer = clients.producer(self._settings, transactional, defaults=PRODUCER_DEFAULTS)
            try:
                producer.init_transactions(ADMIN_TIMEOUT_SECONDS)
            except KafkaException as error:
                self._note_failure(error)
            else:
                self.catch_up()
                self._producer = producer

    def commit(
        self, artifacts: Iterable[tuple[bytes, bytes]], queue: Iterable[KeyValue], models_to_come: Collection[str] = ()
    ) -> bool:
        """Writes to both topics, all or nothing, and reads that back.

        After False this is no longer the current writer, and only reading the topics again tells what was written.
        """
        producer, self._producer = self._producer, None
        assert producer is not None, "call hold before deciding what to write"
        new_models = ",".join(name for name in models_to_come if name not in self.serving.models)
        headers: Any = {MODELS_TO_COME: new_models.encode()} if models_to_come else {}
        try:
            producer.begin_transaction()
            for raw_key, artifact in artifacts:
                producer.produce(self._topics.artifacts, artifact, raw_key, partition=0, headers=headers)
            for key, value in queue:
                producer.produce(self._topics.releases, value, key, partition=0)
            producer.commit_transaction(ADMIN_TIMEOUT_SECONDS)
        except KafkaException as error:
            self._serving = None  # Its usage counts what was admitted for this commit.
            await_replies(producer, ADMIN_TIMEOUT_SECONDS)
            self._note_failure(error)
            return False
        self._producer, self._failures = producer, 0
        self.catch_up()
        return True

    def close(self) -> None:
        self._producer = None
        self.artifacts.close()
        self.queue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _absorb(self, keys: list[str]) -> bool:
        if keys and self._serving and not self._serving.absorb(keys):
            self._serving = None
        return bool(keys)

    def _note_failure(self, exception: KafkaException) -> None:
        error: KafkaError = exception.args[0]
        self._failures += 1
        # The client has many ways to report a fence, depending on the call that first meets it.
        passing = error.code() in FENCED or error.fatal() or error.txn_requires_abort()
        passing = passing or error.code() in (KafkaError._FATAL, KafkaError._STATE)
        if not passing or clients.is_denied(error) or self._failures >= MAX_FAILURES_IN_A_ROW:
            self._failures = 0
            failure = clients.failure(self._settings, "commit a release", error)
            raise (clients.Unreachable(str(failure)) if error.retriable() else failure) from None
