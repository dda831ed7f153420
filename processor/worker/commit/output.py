"""Writes vectors, late events and dead letters in transactions, each with the positions that it reaches."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
import pyarrow as pa
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import TIME
from f3.planner.batches import Assignment, Vectors
from f3.planner.simd.arrow_columns import text_buffers
from f3.processor import metrics
from f3.processor.codecs.vectors.codec import Encoded, encode_in_slices, text_keys
from f3.processor.journal.sequencer import MicroBatch
from f3.processor.kafka import clients
from f3.processor.kafka.topics import Topics
from f3.processor.kafka.writing import await_replies
from f3.processor.settings import Settings
from f3.processor.worker.commit.hanging_transactions import StillOpen, make_sure_of_abort
from f3.processor.worker.commit.partitioner import partition_keys
from f3.processor.worker.commit.shards import Positions
from f3.processor.worker.commit.side_outputs import SideOutput, dead_letters, late_events, unsendable
from f3.processor.worker.state_folder import AbortedTransaction, StateFolder, new_id

SLICE_BYTES = 1 << 20  # Encoded and sent while it is in the cache.
UNSENT_BYTES = 12 << 20
SAMPLED_ROWS = 16
ANY_PARTITION = -1
REQUEST_SECONDS = 3.0
LEAST_TIMEOUT_SECONDS = 1.0  # Of a transaction, in librdkafka.
HANGING_SECONDS = 30.0  # By now Kafka would have ended the transaction of a worker that crashed.
PRODUCING = {
    "linger.ms": 3,  # A commit sends whatever waits.
    "retry.backoff.ms": 1,  # A transaction that starts right after another is told to try again.
    "queue.buffering.max.messages": 0,
    "delivery.report.only.error": True,
}

log = logging.getLogger("f3.worker")


class Output:
    """Sending never raises: a transaction that has failed swallows the rest, and then does not commit."""

    def __init__(self, settings: Settings, folder: StateFolder, giving_up: Callable[[], bool]) -> None:
        self._settings, self._topics, self._folder = settings, Topics(settings), folder
        self._giving_up = giving_up
        self._producer: Producer | None = None
        self.opened_at: float | None = None
        self._began_ms, self._written = 0, set[str]()  # The open transaction's start, and its topics.
        self._blocked_since: float | None = None
        # Kafka may have dropped a marker of the last transaction. If it is not known how that ended, only
        # another id keeps the next marker from deciding it wrongly.
        self._must_renew_id = folder.identity.is_in_doubt
        folder.note(is_in_doubt=True)
        self._failure: KafkaError | None = None
        self._counts: Counter[Any] = Counter()
        self._sampled_time_us: int | None = None

    def connect(self) -> None:
        """Ends what this worker or its predecessor had open, so that no commit includes it. Raises Unreachable."""
        if self._producer is None:
            self._producer = self._start_producer()
        if aborted := self._folder.identity.aborted:
            self._settle(self._producer, aborted)
        if self._must_renew_id:
            self._folder.note(producer_id=new_id(), aborted=None)
            self._producer, self._must_renew_id = None, False
            self._producer = self._start_producer()

    def close(self) -> None:
        if self.opened_at is not None:
            with suppress(F3Error):
                self.abort()
        self._folder.note(is_in_doubt=self._must_renew_id or self.opened_at is not None)

    def _settle(self, producer: Producer, aborted: AbortedTransaction) -> None:
        blocked_since, self._blocked_since = self._blocked_since, None
        try:
            make_sure_of_abort(producer, self._settings, aborted)
            self._folder.note(aborted=None)
        except StillOpen as error:
            if time.monotonic() - (blocked_since := blocked_since or time.monotonic()) < HANGING_SECONDS:
                self._blocked_since = blocked_since
                raise
            log.error("%s. Its readers wait, and the other partitions are served", error)
            self._must_renew_id = True
        except KafkaException as error:
            self._drop_producer()
            raise clients.Unreachable(str(clients.failure(self._settings, "abort a transaction", error))) from None

    def _start_producer(self) -> Producer:
        transactional_id = self._topics.group(f"worker.{self._folder.identity.producer_id}")
        producer = clients.producer(self._settings, {"transactional.id": transactional_id}, defaults=PRODUCING)
        try:
            self._patiently(lambda: producer.init_transactions(REQUEST_SECONDS))
        except KafkaException as error:
            raise clients.failure(self._settings, "start transactions", error) from None
        return producer

    def _drop_producer(self) -> None:
        if self._producer is not None:
            await_replies(self._producer, REQUEST_SECONDS)
        self._producer = None

    def send_vectors(self, vectors: Vectors, topic: str, partitions: Mapping[str, int]) -> None:
        """`topic` is the source that triggered them."""
        layout, values, counts = vectors.layout, vectors.values, vectors.counts
        destination = self._topics.vectors(layout.model)
        events = vectors.events
        size = max(SLICE_BYTES * len(events) // (values.nbytes + 256 * len(events)), 1)
        homes = _partitions(layout, events, partitions[destination])
        self._counts[metrics.VECTORS, layout.model] += len(events)
        for start, encoded in encode_in_slices(layout, events, values, counts, size):
            self._produce(destination, *_in_runs(encoded, homes[start : start + size]))
            for row, reason in encoded.refused:
                self._counts[metrics.VECTORS, layout.model] -= 1
                self._send_side_output(
                    self._topics.dead_letters, unsendable(topic, events.slice(start + row, 1), reason)
                )
        sample = values[:SAMPLED_ROWS]
        self._counts[metrics.SAMPLED_VALUES, layout.model] += sample.size
        self._counts[metrics.SAMPLED_NULLS, layout.model] += int(np.isnan(sample).sum())
        self._sampled_time_us = self._sampled_time_us or vectors.events[TIME][0].as_py()

    def send_side_outputs(self, micro_batch: MicroBatch, assignment: Assignment) -> None:
        for side_output in late_events(micro_batch, assignment):
            self._send_side_output(self._topics.late, side_output)
        for side_output in dead_letters(micro_batch, assignment):
            self._send_side_output(self._topics.dead_letters, side_output)

    def _send_side_output(self, destination: str, side_output: SideOutput) -> None:
        self._produce(destination, [side_output.value], [side_output.key], [ANY_PARTITION], side_output.headers)
        self._counts[side_output.counter] += 1

    def _produce(
        self, topic: str, payloads: Sequence[bytes], keys: Sequence[Any], partitions: Iterable[int], headers: Any = None
    ) -> None:
        producer = self._producer
        assert producer is not None
        if self._failure is not None or not payloads:
            return
        try:
            if self.opened_at is None:
                self.opened_at, self._began_ms = time.monotonic(), _now_ms()
                producer.begin_transaction()
            self._written.add(topic)
            if headers:
                producer.produce(topic, payloads[0], keys[0], headers=headers)
            else:
                deque(map(producer.produce, repeat(topic), payloads, keys, partitions), maxlen=0)
            producer.poll(0)
            # Back-pressure. Messages that time out fail the transaction, which ends this too.
            while len(producer) * len(payloads[0] or b"") > UNSENT_BYTES:
                producer.poll(0.002)
        except KafkaException as error:
            self._failure = error.args[0]
        except BufferError:
            self._failure = KafkaError(KafkaError._QUEUE_FULL)

    def commit(self, positions: Positions, membership: Any) -> bool:
        """False if it failed, or may have: then call `abort`, and go back to the positions that Kafka has."""
        shards = self._topics.shards
        key = ",".join(map(str, sorted(positions.seqs)))
        self._produce(shards, [positions.model_dump_json().encode()], [key], [0])
        offsets = [
            TopicPartition(
                shards, shard, 0, Positions(deployment=positions.deployment, seqs={shard: seq}).model_dump_json()
            )
            for shard, seq in positions.seqs.items()
        ]
        producer = self._producer
        assert producer is not None
        try:
            if self._failure is None:
                self._patiently(lambda: self._send_offsets(producer, offsets, membership))
                self._end_with_commit(producer)
        except KafkaException as error:
            self._failure = error.args[0]
        if self._failure is not None:
            return False
        for (counter, *labels), count in self._counts.items():
            counter.labels(*labels).inc(count)
        if self._sampled_time_us is not None:
            metrics.LATENCY.observe(max(time.time() - self._sampled_time_us / 1e6, 0))
        self._reset()
        return True

    def _end_with_commit(self, producer: Producer) -> None:
        try:
            self._patiently(lambda: producer.commit_transaction(REQUEST_SECONDS))
        except KafkaException as error:
            cause = error.args[0]
            never_asked = cause.retriable() and _unanswered(producer)  # It waits for all records first.
            if not (never_asked or cause.txn_requires_abort() or cause.code() == KafkaError._FENCED):
                self._written, self._must_renew_id = set(), True  # It may have gone through.
            raise

    def _send_offsets(self, producer: Producer, offsets: list[TopicPartition], membership: Any) -> None:
        """On a thread that can be left behind: librdkafka ignores the timeout once the group's coordinator is gone."""
        outcome: SimpleQueue[KafkaException | None] = SimpleQueue()

        def send() -> None:
            try:
                producer.send_offsets_to_transaction(offsets, membership, REQUEST_SECONDS)
                outcome.put(None)
            except KafkaException as error:
                outcome.put(error)
            if self._producer is not producer:  # It was left behind, and this is the last of it.
                await_replies(producer, REQUEST_SECONDS)

        Thread(target=send, name="offsets", daemon=True).start()
        try:
            error = outcome.get(timeout=REQUEST_SECONDS + 1)
        except Empty:
            self._producer = None  # It never commits, and its successor's start aborts its transaction.
            error = KafkaException(KafkaError(KafkaError._TIMED_OUT, "the group's coordinator did not answer"))
        if error is not None:
            raise error

    def abort(self) -> None:
        """Leaves no transaction open, or else no producer; the next one's start then settles it."""
        failure, producer = self._failure, self._producer
        if failure is not None and failure.name().endswith("AUTHORIZATION_FAILED"):
            raise clients.failure(self._settings, "commit vectors", failure)
        log.warning(
            "abandoned a transaction, whose work will be done again: %s",
            failure.str() if failure else "the worker has lost its shards, or is stopping",
        )
        metrics.ABORTS.inc()
        if self._written and not self._settings.embedded:
            transaction = AbortedTransaction(
                topics=frozenset(self._written), began_ms=self._began_ms, ended_ms=_now_ms()
            )
            self._folder.note(aborted=transaction)
        if failure is not None and failure.code() == KafkaError._FENCED:
            # Too soon for a timeout, so its ids are in use elsewhere, from a copy of the state folder.
            if time.monotonic() - (self.opened_at or 0) < LEAST_TIMEOUT_SECONDS:
                self._folder.note(worker_id=new_id())
                self._must_renew_id = True
            self._drop_producer()
        elif producer is not None:
            try:
                producer.abort_transaction(REQUEST_SECONDS)
            except KafkaException:
                self._drop_producer()
        self._reset()

    def _reset(self) -> None:
        self.opened_at = self._failure = self._sampled_time_us = None
        self._written.clear()
        self._counts.clear()

    def _patiently(self, request: Callable[[], object]) -> None:
        while True:
            try:
                request()
                return
            except KafkaException as error:
                if not error.args[0].retriable() or self._giving_up():
                    raise


def _unanswered(producer: Producer) -> int:
    with suppress(KafkaException):
        return producer.flush(0)
    return 0


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _partitions(layout: Layout, events: pa.Table, count: int) -> np.ndarray:
    """Those that Java's producer would choose. A null key leaves the choice to librdkafka."""
    partitions = np.full(len(events), ANY_PARTITION)
    if layout.key:
        keys = text_keys(layout, events)
        partition_keys(*text_buffers(keys), count, partitions)
        if keys.null_count:
            partitions[keys.is_null().to_numpy(zero_copy_only=False)] = ANY_PARTITION
    return partitions


def _in_runs(encoded: Encoded, partitions: np.ndarray) -> tuple[Any, Any, Any]:
    """Each partition's records together, which librdkafka takes a quarter faster. They keep their order."""
    if len(partitions) < 2 or len(encoded.keys) != len(partitions) or encoded.refused:
        return encoded.payloads, encoded.keys, repeat(ANY_PARTITION)
    seq = np.argsort(partitions.astype(np.int16), kind="stable")
    pick = itemgetter(*seq.tolist())
    return pick(encoded.payloads), pick(encoded.keys), partitions[seq].tolist()
