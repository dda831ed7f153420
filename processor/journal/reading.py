"""Reads the journal into a sequencer."""

from collections import deque
from collections.abc import Iterator
from typing import Self

from confluent_kafka import Message

from f3.processor.journal.micro_batch import MicroBatch
from f3.processor.journal.sequencer import Sequencer
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import Topics
from f3.processor.settings import Settings

RECORDS_AT_ONCE = 256
BYTES_AT_ONCE = 4 << 20
READING = {"max.partition.fetch.bytes": 4 << 20, "queued.max.messages.kbytes": 16 << 10}
WRITING = {"linger.ms": 0, "compression.type": "lz4", "message.timeout.ms": 0, "delivery.report.only.error": True}


class JournalReader:
    """Carries on from where the sequencer stands. Raises MissingOffset if that has been trimmed."""

    def __init__(self, settings: Settings, sequencer: Sequencer) -> None:
        self.sequencer = sequencer
        self.follower = Follower(settings, Topics(settings).journal, sequencer.offset, defaults=READING)
        self._waiting: deque[Message] = deque()

    @property
    def has_more(self) -> bool:
        return bool(self._waiting)

    def micro_batches(self, timeout: float, end: int | None = None) -> Iterator[MicroBatch]:
        """From a few megabytes of records, below `end` if given. Take all of them."""
        if len(self._waiting) < RECORDS_AT_ONCE and sum(map(len, self._waiting)) < BYTES_AT_ONCE:
            self._waiting += self.follower.poll(0 if self._waiting else timeout, RECORDS_AT_ONCE)
        records, size = [], 0
        while self._waiting and size < BYTES_AT_ONCE and (end is None or (self._waiting[0].offset() or 0) < end):
            size += len(record := self._waiting.popleft())
            records.append((record.offset() or 0, record.value()))
        return self.sequencer.read(records)

    def micro_batches_until(self, end: int) -> Iterator[MicroBatch]:
        """Waits as long as it takes."""
        while self.sequencer.offset < end:
            yield from self.micro_batches(0.1, end)

    def close(self) -> None:
        self.follower.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
