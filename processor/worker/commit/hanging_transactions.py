"""Aborts once more what an aborted transaction has left open.

Kafka drops the marker for a partition that has no leader when a transaction ends (KAFKA-20734). The records there
stay open, and the same producer's next marker decides them: a commit would show aborted vectors to every reader.
"""

import logging
from collections.abc import Collection

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, OffsetSpec

from f3.processor.clock import record_timestamp
from f3.processor.kafka import clients
from f3.processor.kafka.offsets import Partition, list_offsets
from f3.processor.kafka.reading import HANGING_ADVICE, Follower
from f3.processor.kafka.retrying import attempts
from f3.processor.kafka.topics import partition_count
from f3.processor.settings import Settings
from f3.processor.worker.state_folder import AbortedTransaction

MARKER_SECONDS = 1.0  # A marker that is merely on its way has arrived after this.
REQUEST_SECONDS = 3.0

log = logging.getLogger("f3.worker")


class StillOpen(clients.Unreachable):
    """What may be this transaction's records lie behind another's, or were aborted again to no effect."""

    def __init__(self, places: Collection[Partition]) -> None:
        super().__init__(f"a transaction is still open in {_named(places)}; {HANGING_ADVICE}")


def make_sure_of_abort(producer: Producer, settings: Settings, aborted: AbortedTransaction) -> None:
    """Aborts the transaction again in each partition where it is still open.

    Raises Unreachable while some of it may be open, or KafkaException if the producer is of no more use.
    """
    admin = clients.admin(settings)
    if places := _still_open(admin, settings, aborted):
        log.warning("aborting again in %s, where a transaction is still open", _named(places))
        producer.begin_transaction()
        for topic, partition in places:
            producer.produce(topic, None, b"aborted", partition, timestamp=record_timestamp())
        producer.flush(REQUEST_SECONDS)
        producer.abort_transaction(REQUEST_SECONDS)
        if places := _still_open(admin, settings, aborted):
            raise StillOpen(places)


def _still_open(admin: AdminClient, settings: Settings, aborted: AbortedTransaction) -> list[Partition]:
    places = [(topic, p) for topic in aborted.topics for p in range(partition_count(admin, settings, topic))]
    ends = _offsets(admin, places, OffsetSpec.latest())
    for _ in attempts(MARKER_SECONDS, pause_seconds=0.005):
        open_from = _offsets(admin, places, OffsetSpec.latest(), committed=True)
        if not (places := [place for place in places if open_from[place] < ends[place]]):
            break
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


def _first_record(
    settings: Settings, aborted: AbortedTransaction, place: Partition, start: int, end: int
) -> int | None:
    """The offset of the first record stamped within the transaction. Kafka's own search also finds markers."""
    with Follower(settings, place[0], start, partition=place[1], committed=False) as follower:
        own = (one for one in follower.catch_up(end) if aborted.began_ms <= one.timestamp()[1] <= aborted.ended_ms)
        return next((record.offset() for record in own), None)


def _offsets(
    admin: AdminClient, places: Collection[Partition], which: OffsetSpec, *, committed: bool = False
) -> dict[Partition, int]:
    found, errors = list_offsets(admin, places, which, REQUEST_SECONDS, committed=committed)
    if errors:
        raise clients.Unreachable(f"no leader answers for {_named(errors)}; check the brokers")
    return found


def _named(places: Collection[Partition]) -> str:
    topic, partition = min(places)
    return f"topic {topic!r}, partition {partition}" + (f" and {len(places) - 1} more" if len(places) > 1 else "")
