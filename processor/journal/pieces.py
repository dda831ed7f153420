"""Splits a record that is too large for one Kafka message, and joins it again.

A record takes effect at its last piece. Other writers' messages may lie between its pieces: were that to void it,
a large activation would never get through a busy journal.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from uuid import uuid4

from confluent_kafka import Producer

from f3.artifacts.errors import F3Error
from f3.processor.journal.blocks import Block
from f3.processor.journal.records import MAX_UNPACKED_BYTES, PREFIX, Piece, read_record, write_record
from f3.processor.kafka.clients import PIECE_BYTES
from f3.processor.kafka.topics import Topics
from f3.processor.kafka.writing import write
from f3.processor.settings import Settings

ABANDONED_AFTER_OFFSETS = 100_000  # A record whose next piece has not come within so many is void.
PIECE_HEADER_START = b'{"kind":"piece"'


def split(record: bytes) -> Iterator[bytes]:
    """The messages to write for a record, in order."""
    if len(record) <= PIECE_BYTES:
        yield record
        return
    id, starts, view = uuid4().hex, range(0, len(record), PIECE_BYTES), memoryview(record)
    for index, start in enumerate(starts):
        yield write_record(Piece(id=id, index=index, pieces=len(starts)), view[start : start + PIECE_BYTES])


def append(producer: Producer, settings: Settings, records: Iterable[bytes]) -> int:
    """Writes records to the journal, waits for the broker, and returns the offset after the last. Raises F3Error."""
    messages = ((None, message) for record in records for message in split(record))
    return write(producer, settings, Topics(settings).journal, messages)


@dataclass(slots=True)
class _Unfinished:
    next_index: int
    last_offset: int
    bodies: list[bytes | memoryview]


class Joiner:
    """Takes the journal's messages in order. What it gives depends on nothing else, so all readers agree."""

    def __init__(self) -> None:
        self.unfinished: dict[str, _Unfinished] = {}

    def join(self, offset: int, value: bytes | None) -> list[bytes | None]:
        """The record that this message is or completes, if any. A malformed one is passed on as it is."""
        for id in [id for id, one in self.unfinished.items() if offset - one.last_offset > ABANDONED_AFTER_OFFSETS]:
            del self.unfinished[id]
        if value is None or not value.startswith(PIECE_HEADER_START, PREFIX.size):
            return [value]
        try:
            piece, body = read_record(value)
        except F3Error:
            return [value]
        if not isinstance(piece, Piece):
            return [value]
        record = self.unfinished.pop(piece.id, None) or _Unfinished(0, offset, [])
        if piece.index != record.next_index or piece.pieces * PIECE_BYTES > MAX_UNPACKED_BYTES:
            return []
        if piece.index + 1 == piece.pieces:
            return [b"".join([*record.bodies, body])]
        self.unfinished[piece.id] = _Unfinished(piece.index + 1, offset, [*record.bodies, body])
        return []

    def to_blocks(self) -> Iterator[Block]:
        for id, one in self.unfinished.items():
            yield {"id": id, "next_index": one.next_index, "last_offset": one.last_offset}, b"".join(one.bodies)

    def restore(self, block: Block) -> None:
        label, content = block
        self.unfinished[label["id"]] = _Unfinished(
            int(label["next_index"]), int(label["last_offset"]), [bytes(content)]
        )
