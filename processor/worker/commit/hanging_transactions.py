"""Aborts once more what an aborted transaction has left open.

Kafka drops the marker for a partition that has no leader when a transaction ends (KAFKA-20734). The records there
stay open, and the same producer's next marker decides them: a commit would show aborted vectors to every reader.
"""

import logging
import time
from collections.abc import Collection

from confluent_kafka import IsolationLevel, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from f3.processor.kafka import clients
from f3.processor.kafka.reading import HANGING_ADVICE, Follower
from f3.processor.kafka.topics import partition_count
from f3.processor.settings import Settings
from f3.processor.worker.state_folder import AbortedTransaction

Place = tuple[str, int]

MARKER_SECONDS = 1.0  # A marker that is merely on its way has arrived after this.
REQUEST_SECONDS = 3.0

log = logging.getLogger("f3.worker")


class StillOpen(clients.Unreachable):
    """What may be this transaction's records lie behind another's, or were aborted again to no effect."""

    def __init__(self, places: Collection[Place]) -> None:
        super().__init__(f"a transaction is still open in {_named(places)}; {HANGING_ADVICE}")


def make_sure_of_abort(producer: Producer, settings: Settings, aborted: AbortedTransaction) -> None:
    """Raises Unreachable until nothing of it is open, or KafkaException if the producer is of no more use."""
    admin = clients.admin(settings)
    if places := _still_open(admin, settings, aborted):
        log.warning("aborting again in %s, where a transaction is still open", _named(places))
        producer.begin_transaction()
        for topic, partition in places:
            producer.produce(topic, None, b"aborted", partition)
        producer.flush(REQUEST_SECONDS)
        producer.abort_transaction(REQUEST_SECONDS)
        if places := _still_open(admin, settings, aborted):
            raise StillOpen(places)


def _still_open(admin: AdminClient, settings: Settings, aborted: AbortedTransaction) -> list[Place]:
    places = [(topic, p) for topic in aborted.topics for p in range(partition_count(admin, settings, topic))]
    ends, deadline = _offsets(admin, places, OffsetSpec.latest()), time.monotonic() + MARKER_SECONDS
    while True:
        open_from = _offsets(admin, places, OffsetSpec.latest(), IsolationLevel.READ_COMMITTED)
        places = [place for place in places if open_from[place] < ends[place]]
        if not places or time.monotonic() > deadline:
            break
        time.sleep(0.005)
    firsts = {
        place: _first_record(settings, aborted, place, max(not_before, open_from[place]), ends[place])
        for place, not_before in _offsets(admin, places, OffsetSpec.for_timestamp(aborted.began_ms)).items()
        if not_before >= 0
    }
    places = [place for place, first in firsts.items() if first is not None]
    # What is open before them may be this producer's too, and committed.
    if behind := [place for place in places if firsts[place] != open_from[place]]:
        raise StillOpen(behind)
    return places


def _first_record(settings: Settings, aborted: AbortedTransaction, place: Place, start: int, end: int) -> int | None:
    """The offset of the first that is of the transaction's time. Kafka's own search also finds markers."""
    with Follower(settings, place[0], start, partition=place[1], committed=False) as follower:
        own = (one for one in follower.catch_up(end) if aborted.began_ms <= one.timestamp()[1] <= aborted.ended_ms)
        return next((record.offset() for record in own), None)


def _offsets(
    admin: AdminClient,
    places: Collection[Place],
    which: OffsetSpec,
    isolation: IsolationLevel = IsolationLevel.READ_UNCOMMITTED,
) -> dict[Place, int]:
    request = {TopicPartition(*place): which for place in places}
    replies = admin.list_offsets(request, isolation_level=isolation, request_timeout=REQUEST_SECONDS) if places else {}
    answered = {
        (at.topic, at.partition): reply.result().offset for at, reply in replies.items() if not reply.exception()
    }
    if which is OffsetSpec.latest():  # It can be negative, with no error, during a failover.
        answered = {place: offset for place, offset in answered.items() if offset >= 0}
    if silent := set(places) - answered.keys():
        raise clients.Unreachable(f"no leader answers for {_named(silent)}; check the brokers")
    return answered


def _named(places: Collection[Place]) -> str:
    topic, partition = min(places)
    return f"topic {topic!r}, partition {partition}" + (f" and {len(places) - 1} more" if len(places) > 1 else "")
