"""Ends a silent worker's open transaction, behind which all readers wait, and lets that worker find out who did."""

from f3.artifacts.errors import F3Error
from f3.processor.kafka import clients
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import Topics
from f3.processor.kafka.writing import write
from f3.processor.settings import Settings

FENCING_SECONDS = 5.0
RECENT_RECORDS = 20_000  # Of the clock topic: some minutes of heartbeats.


def transactional_id(settings: Settings, producer_id: str) -> str:
    return Topics(settings).group(f"worker.{producer_id}")


def fence(settings: Settings, producer_id: str) -> None:
    """Aborts the producer's transaction, as its timeout would later. Raises F3Error or KafkaException.

    It starts no transaction itself, whose marker could decide records that an earlier one has left open.
    """
    # First, so that a worker that finds itself fenced is sure to find the notice.
    write(clients.producer(settings), settings, Topics(settings).clock, [(_notice_key(producer_id), b"")])
    successor = clients.producer(settings, {"transactional.id": transactional_id(settings, producer_id)})
    successor.init_transactions(FENCING_SECONDS)


def was_fenced_by_peer(settings: Settings, producer_id: str) -> bool:
    """As opposed to a timeout, or a copy of the state folder. True also if Kafka will not say."""
    try:
        with Follower(settings, Topics(settings).clock) as follower:
            start, end = follower.start_offset(), follower.end_offset()
        with Follower(settings, Topics(settings).clock, max(start, end - RECENT_RECORDS)) as follower:
            return any(record.key() == _notice_key(producer_id) for record in follower.catch_up(end))
    except F3Error:
        return True


def _notice_key(producer_id: str) -> bytes:
    return f"fenced/{producer_id}".encode()
