"""Notices within about a second that another worker has stopped ingesting, and stands in for it.

Ingest needs no ownership, so a wrong guess costs only repeated work. Workers that share the shards send heartbeats
through the `clock` topic. Each measures a peer's silence in its own heartbeats that have come back since, so neither
an outage nor a pause of its own makes it suspect the others.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal
from uuid import uuid4

import numpy as np
from confluent_kafka import OFFSET_END, KafkaException, Producer
from pydantic import ValidationError

from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import Record
from f3.planner.batches import Flags
from f3.processor.clock import record_timestamp
from f3.processor.kafka import clients
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import Topics
from f3.processor.settings import Settings
from f3.processor.task.progress import Progress
from f3.processor.threads import Background, SerialExecutor
from f3.processor.worker.commit.fencing import fence
from f3.processor.worker.state_folder import Id, StateFolder

HEARTBEAT_SECONDS = 0.2
MISSED_HEARTBEATS = 5
SILENT_SECONDS = HEARTBEAT_SECONDS * MISSED_HEARTBEATS
RETRY_SECONDS = 5.0
KEY = b"heartbeat"  # One for all, so that compaction keeps nothing of workers that have gone.

log = logging.getLogger("f3.worker")


class Heartbeat(Record):
    format_version: Literal[1] = 1
    process: str
    producer_id: Id
    shards: tuple[int, ...]  # Empty in its last heartbeat.
    is_ingesting: bool


@dataclass(slots=True)
class _Peer:
    heartbeat: Heartbeat
    missed: int = 0


class Peers(Background):
    def __init__(self, settings: Settings, progress: Callable[[], Progress], folder: StateFolder) -> None:
        super().__init__()
        self._settings, self._topics, self._progress, self._folder = settings, Topics(settings), progress, folder
        self._process = uuid4().hex
        self._peers: dict[str, _Peer] = {}
        self._returned = 0  # Its own heartbeats that have come back since it began to listen.
        self._ingested_at = 0.0
        self._covered: Flags | None = None  # Others' shards whose source partitions it ingests.
        self._fencer = SerialExecutor("fencer")

    @property
    def is_alone(self) -> bool:
        return bool(self._progress().owned.all())

    def progress(self) -> Progress:
        """The worker's progress, as if it also owned the shards that it stands in for."""
        progress, covered = self._progress(), self._covered
        return progress if covered is None else replace(progress, owned=progress.owned | covered)

    def note_ingesting(self) -> None:
        """The ingester calls this at each turn in which it can take messages."""
        self._ingested_at = time.monotonic()

    def _shares_shards(self) -> bool:
        owned = self._progress().owned
        return bool(owned.any() and not owned.all()) and not self._stopping.is_set()

    def _run(self) -> None:
        while not (self._settings.embedded or self._stopping.wait(HEARTBEAT_SECONDS)):
            if self._shares_shards():
                try:
                    self._exchange_heartbeats()
                except (F3Error, KafkaException) as error:
                    log.warning("cannot hear the other workers, so a failover would be slower: %s", error)
                    self._stopping.wait(RETRY_SECONDS)
                self._peers, self._returned, self._covered = {}, 0, None
        self._fencer.close()

    def _exchange_heartbeats(self) -> None:
        producer = clients.producer(self._settings, defaults={"linger.ms": 0, "message.timeout.ms": 1000})
        with Follower(self._settings, self._topics.clock, OFFSET_END) as follower:
            while self._shares_shards():
                self._send(producer, self._progress().owned.nonzero()[0].tolist())
                next_at, has_returned = time.monotonic() + HEARTBEAT_SECONDS, False
                while (left := next_at - time.monotonic()) > 0:
                    for record in follower.poll(left):
                        has_returned |= record.key() == KEY and self._hear(record.value() or b"")
                if has_returned:
                    self._judge()
            self._send(producer, [])
            producer.flush(1)

    def _send(self, producer: Producer, shards: list[int]) -> None:
        heartbeat = Heartbeat(
            process=self._process,
            producer_id=self._folder.identity.producer_id,
            shards=tuple(shards),
            is_ingesting=self._is_ingesting(),
        )
        value = heartbeat.model_dump_json().encode()
        producer.produce(self._topics.clock, value, KEY, partition=0, timestamp=record_timestamp())
        producer.poll(0)

    def _is_ingesting(self) -> bool:
        return time.monotonic() - self._ingested_at < SILENT_SECONDS

    def _hear(self, value: bytes) -> bool:
        """Returns whether the heartbeat is its own."""
        with suppress(ValidationError):
            heartbeat = Heartbeat.model_validate_json(value)
            if heartbeat.process == self._process:
                return True
            self._peers.pop(heartbeat.process, None)
            if heartbeat.shards:
                self._peers[heartbeat.process] = _Peer(heartbeat)
        return False

    def _judge(self) -> None:
        """Counts one more of its own heartbeats against each peer, and acts on what that shows."""
        self._returned += 1
        for process, peer in list(self._peers.items()):
            peer.missed += 1
            if peer.missed > MISSED_HEARTBEATS:
                del self._peers[process]
                # Only silence ends a transaction. A peer that is slow but heard would never finish a long one.
                if peer.heartbeat.producer_id != self._folder.identity.producer_id:
                    self._fencer.submit(partial(self._fence, peer.heartbeat.producer_id))
        covered = self._share_of_unclaimed() if self._returned > MISSED_HEARTBEATS and self._is_ingesting() else None
        if covered is not None and self._covered is None:
            log.warning("ingesting for %d shards whose owner is silent or slow", covered.sum())
        elif covered is None and self._covered is not None:
            log.info("no longer ingesting for another worker")
        self._covered = covered

    def _share_of_unclaimed(self) -> Flags | None:
        """Deals the shards that nobody ingests for among the workers that do ingest."""
        owned = self._progress().owned
        ingesting = {process: peer.heartbeat for process, peer in self._peers.items() if peer.heartbeat.is_ingesting}
        claimed = [shard for heartbeat in ingesting.values() for shard in heartbeat.shards]
        shards, workers = np.arange(len(owned)), sorted([self._process, *ingesting])
        share: Flags = ~owned & ~np.isin(shards, claimed) & (shards % len(workers) == workers.index(self._process))
        return share if share.any() else None

    def _fence(self, producer_id: str) -> None:
        try:
            fence(self._settings, producer_id)
            log.warning("ended any open transaction of producer %s, whose worker is silent", producer_id)
        except (F3Error, KafkaException) as error:
            log.warning("could not end the transaction of producer %s, whose worker is silent: %s", producer_id, error)
