"""Runs a feature set over past events, in the order in which a worker would merge them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from f3.artifacts.catalogue.feature_set import FeatureSet
from f3.artifacts.graph.schema import TIME, SourceSpec
from f3.planner.batches import Batch, Events, Vectors
from f3.planner.compile.plan import build_plan
from f3.planner.runtime.engine import Engine
from f3.planner.state.dedupe import SeenIds
from f3.processor.progress_callback import Advance, unwatched

ROW = "$row"  # int64: an event's place in its input.
MAX_COLUMN_GROUPS = 4  # Few models have keys for more.


class Input(Protocol):
    """One source's decoded events."""

    spec: SourceSpec

    def in_time_order(self) -> Iterator[pa.Table]:
        """Tables that are not empty, with ties in input order and duplicates included. Called once."""


@dataclass(eq=False)
class _TableInput:
    spec: SourceSpec
    table: pa.Table

    def in_time_order(self) -> Iterator[pa.Table]:
        if len(self.table):
            yield self.table.append_column(ROW, pa.array(np.arange(len(self.table)))).sort_by(TIME).combine_chunks()


def run_tables(
    feature_set: FeatureSet, tables: Mapping[str, pa.Table], column_major: bool = False
) -> Iterator[Vectors]:
    """Every model's vectors, in time order, from decoded events in any order.

    Duplicates are dropped, and topics that the feature set does not read are ignored.
    `Vectors.events` has a ROW column: each event's row in its table.
    """
    histories = {
        t: _TableInput(feature_set.sources[t], table) for t, table in tables.items() if t in feature_set.sources
    }
    return Replay(feature_set, histories).vectors(column_major)


class Replay:
    """Given `labels`, only their rows trigger. They do not count, and see no event of their own instant."""

    def __init__(self, feature_set: FeatureSet, histories: Mapping[str, Input], labels: Input | None = None) -> None:
        self._feature_set, self._labels = feature_set, labels
        self._inputs = [] if labels is None else [labels]
        self._inputs += [histories[topic] for topic in feature_set.topics_in_tie_order() if topic in histories]
        self._seen = {history: SeenIds(history.spec) for history in histories.values() if history.spec.id is not None}
        self._placed = 0
        self.duplicates = 0

    def vectors(self, column_major: bool, advance: Advance = unwatched) -> Iterator[Vectors]:
        """Advances by events."""
        plan = build_plan(self._feature_set, column_groups=MAX_COLUMN_GROUPS if column_major else 1)
        engine = Engine(plan, column_major, threads=min(pa.cpu_count(), MAX_COLUMN_GROUPS))
        watermark_us = None
        for tables, reached_us in _merged_by_time([history.in_time_order() for history in self._inputs]):
            if watermark_us is not None:
                engine.expire(watermark_us)
                for seen in self._seen.values():
                    seen.expire(watermark_us)
            fresh = {self._inputs[at]: self._fresh(self._inputs[at], table) for at, table in tables.items()}
            if fresh := {history: table for history, table in fresh.items() if len(table)}:
                yield from engine.run(self._batch(fresh))
            advance(sum(map(len, tables.values())))
            watermark_us = reached_us

    def _fresh(self, history: Input, table: pa.Table) -> pa.Table:
        if history not in self._seen or (fresh := self._seen[history].fresh(table)).all():
            return table
        self.duplicates += len(table) - int(fresh.sum())
        return table.filter(fresh)

    def _batch(self, tables: dict[Input, pa.Table]) -> Batch:
        sizes = [len(table) for table in tables.values()]
        seq = np.arange(self._placed, self._placed + sum(sizes))
        self._placed += len(seq)
        if len(tables) > 1:
            times = np.concatenate([table[TIME].to_numpy() for table in tables.values()])
            seq[np.argsort(times, kind="stable")] = seq.copy()
        batch: Batch = {}
        for (history, table), places in zip(tables.items(), np.split(seq, np.cumsum(sizes)), strict=False):
            topic = history.spec.topic
            if self._labels is None:
                batch[topic] = Events(table, places)
                continue
            triggers = np.full(len(table), history is self._labels)
            if topic in batch:  # The labels came first, and stand for events of this topic.
                places = np.concatenate([batch[topic].seq, places])
                rising = np.argsort(places)
                triggers = rising < len(batch[topic].seq)
                table, places = pa.concat_tables([batch[topic].table, table]).take(rising), places[rising]
            batch[topic] = Events(table, places, triggers, ~triggers)
        return batch


def _merged_by_time(inputs: list[Iterator[pa.Table]]) -> Iterator[tuple[dict[int, pa.Table], int]]:
    """Rows of the inputs, by input, that no later row comes before; and the time that they reach.

    Of rows with equal times, those of an earlier input come first.
    """
    heads: dict[int, pa.Table] = {}
    while True:
        for at, tables in enumerate(inputs):
            if at not in heads:
                with suppress(StopIteration):
                    heads[at] = next(tables)
        if not heads:
            return
        reached_us, slowest = min((head[TIME][-1].as_py(), at) for at, head in heads.items())
        step = {}
        for at in sorted(heads):
            head = heads.pop(at)
            ready = int(np.searchsorted(head[TIME].to_numpy(), reached_us, "right" if at <= slowest else "left"))
            if ready:
                step[at] = head.slice(0, ready)
            if ready < len(head):
                heads[at] = head.slice(ready)
        yield step, reached_us
