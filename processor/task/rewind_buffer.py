"""Recent micro-batches, kept so that their vectors can be made again after an abort or for a shard taken over."""

from collections import deque
from dataclasses import replace

from f3.processor.journal.micro_batch import MicroBatch

MAX_EVENTS_KEPT = 1_000_000


class RewindBuffer:
    def __init__(self) -> None:
        self._micro_batches: deque[MicroBatch] = deque()
        self.settled: MicroBatch | None = (
            None  # The last whole micro-batch that no shard still needs, without its events.
        )

    def add(self, micro_batch: MicroBatch) -> None:
        self._micro_batches.append(micro_batch)

    def settle(self, seq: int) -> MicroBatch | None:
        """Drops what all shards have committed, or is too much. Returns the last that lets state expire."""
        last = None
        while self._micro_batches and (
            self._micro_batches[0].end <= seq
            or self._micro_batches[-1].end - self._micro_batches[0].end > MAX_EVENTS_KEPT
        ):
            micro_batch = self._micro_batches.popleft()
            if micro_batch.expiry_us:
                last = replace(micro_batch, by_topic={}, dead=[], late_spans=(), late=None)
                self.settled = last if micro_batch.end <= seq else self.settled
        return last

    def take_back_to(self, seq: int) -> list[MicroBatch] | None:
        """The micro-batches from the one that holds this sequence number on, or None if it is no longer here."""
        if not self._micro_batches or self._micro_batches[0].start > seq:
            return None
        taken: deque[MicroBatch] = deque()
        while self._micro_batches and self._micro_batches[-1].end > seq:
            taken.appendleft(self._micro_batches.pop())
        return list(taken)
