"""Where events lie while the merge holds them."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from f3.artifacts.graph.schema import SourceSpec
from f3.planner.batches import Ints
from f3.planner.opcodes import NEVER
from f3.processor.journal.columns import conformed


@dataclass(slots=True)
class _Entry:
    first_id: int
    topic: str
    table: pa.Table
    left: int
    offset: int  # Of its record.


class EventBuffer:
    """Keeps each record's events until the last has been taken. Its rows have consecutive ids."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._next_id = 0

    def put(self, topic: str, table: pa.Table, offset: int) -> Ints:
        self._entries.append(_Entry(self._next_id, topic, table, len(table), offset))
        self._next_id += len(table)
        return np.arange(self._next_id - len(table), self._next_id)

    def oldest_offsets(self) -> dict[str, int]:
        """By topic, the offset of the first record whose events are not all taken."""
        return {entry.topic: entry.offset for entry in reversed(self._entries)}

    def gather(self, ids: Ints, specs: Mapping[str, SourceSpec], take: bool) -> Iterator[tuple[str, Ints, pa.Table]]:
        """For each topic, which of the ids are its own, and their events in that order."""
        if not len(ids):
            return
        start = bisect_right(self._entries, ids.min(), key=lambda entry: entry.first_id) - 1
        entries = self._entries[start : bisect_right(self._entries, ids.max(), key=lambda entry: entry.first_id)]
        homes = np.searchsorted([entry.first_id for entry in entries], ids, "right") - 1
        counts = np.bincount(homes)
        lowest, highest = np.full(len(entries), NEVER), np.zeros(len(entries), np.int64)
        np.minimum.at(lowest, homes, ids)
        np.maximum.at(highest, homes, ids)
        by_topic: dict[str, list[int]] = {}
        for index in np.flatnonzero(counts).tolist():
            by_topic.setdefault(entries[index].topic, []).append(index)
            entries[index].left -= take * counts[index]
        if take:
            self._entries = [entry for entry in self._entries if entry.left]
        for topic, own in by_topic.items():
            sizes = highest[own] - lowest[own] + 1
            shift = np.zeros(len(entries), np.int64)
            shift[own] = np.cumsum(sizes) - sizes - lowest[own]
            places = np.arange(len(ids)) if len(by_topic) == 1 else np.flatnonzero(np.isin(homes, own))
            rows = ids[places] + shift[homes[places]]
            tables = [
                entries[i].table.slice(lowest[i] - entries[i].first_id, n) for i, n in zip(own, sizes, strict=True)
            ]
            table = pa.concat_tables([conformed(table, specs[topic]) for table in tables])
            in_order = len(table) == len(rows) and (np.diff(rows) == 1).all()
            yield topic, places, table.combine_chunks() if in_order else table.take(rows)
