"""Cuts micro-batches so that none exhausts memory or outlasts a transaction, which can end only between two."""

import numpy as np

from f3.artifacts.graph.schema import list_of
from f3.planner.batches import Events, Ints
from f3.planner.compile.plan import Pass, Plan
from f3.planner.simd.arrow_columns import column_of
from f3.processor.journal.micro_batch import MicroBatch

OUTPUT_BYTES = 16 << 20
LONGEST_SECONDS = 0.5
FIRST_EVENTS = 4096  # Until something has been measured.


class Cutter:
    """Counts the bytes of vectors from the events' items, and learns from the clock how many events are too many."""

    def __init__(self, output_bytes: int = OUTPUT_BYTES) -> None:
        self._output_bytes, self._most_events = output_bytes, FIRST_EVENTS

    def cut(self, micro_batch: MicroBatch, plan: Plan) -> list[MicroBatch]:
        """The part to run now, which has at least one event, and then the rest if there is any."""
        start, end = micro_batch.start, min(micro_batch.end, micro_batch.start + self._most_events)
        passes = [one for one in plan.passes if one.topic in micro_batch.by_topic]
        widths = sum(one.width for one in passes)
        if any(one.each for one in passes) or 4 * widths * (end - start) > self._output_bytes:
            sizes = np.zeros(end - start, np.int64)
            for one in passes:
                events = micro_batch.by_topic[one.topic]
                events = events.between(0, int(np.searchsorted(events.seq, end)))
                if len(events.seq):
                    sizes[events.seq - start] += 4 * one.width * _rows_of(events, one)
            end = min(end, start + max(int(np.searchsorted(np.cumsum(sizes), self._output_bytes, "right")), 1))
        if end == micro_batch.end:
            return [micro_batch]
        return [micro_batch.between(start, end), micro_batch.between(end, micro_batch.end)]

    def note(self, events: int, seconds: float) -> None:
        """Takes how long a part took."""
        if seconds > LONGEST_SECONDS:
            self._most_events = max(int(events * LONGEST_SECONDS / 2 / seconds), 1)
        elif events >= self._most_events and seconds < LONGEST_SECONDS / 2:
            self._most_events *= 2


def _rows_of(events: Events, one: Pass) -> Ints | int:
    if not one.each:
        return 1
    path = next(name for name in events.table.column_names if list_of(name) == one.each)
    counts: Ints = column_of(events.table, path).value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return counts
