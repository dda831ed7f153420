"""Takes one column group of a chunk through its stores and its steps, a stretch at a time."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from itertools import chain
from time import perf_counter

import numpy as np

from f3.planner.batches import Ints
from f3.planner.compile.stages import Stage, View
from f3.planner.compile.terms import StoreKey, Term
from f3.planner.runtime.inputs import Inputs
from f3.planner.runtime.passes import Chunk, Slice, spans_of
from f3.planner.simd.arrays import aligned
from f3.planner.simd.interpreter import Interpreter
from f3.planner.state.keys import (
    PROBE_ANSWERS,
    PROBE_CODE,
    PROBE_END_VIEW,
    PROBE_FIRST_VIEW,
    PROBE_SEQ,
    PROBE_TIME,
    PROBE_WIDTH,
)
from f3.planner.state.store import NO_PROBES, NO_ROWS, Store, StoreRows


class Runner:
    """Shares no store and no scratch with another, so each can have a thread."""

    def __init__(self, column_group: int, stages: Iterable[Stage], stores: Mapping[StoreKey, Store]) -> None:
        self.stores, self._column_group = stores, column_group
        self._interpreter, self._answers = Interpreter(), aligned((0,))
        self.seconds: dict[StoreKey, float] = {}  # Spent in each store, since someone took them.
        views: dict[StoreKey, list[View]] = {key: [] for key in stores}
        self._first_view: dict[int, int] = {}
        for lookup in (lookup for stage in stages for lookup in stage.lookups):
            self._first_view[id(lookup)] = len(views[lookup.store])
            views[lookup.store] += lookup.views
        for key, store in stores.items():
            store.set_views(views[key])

    def fill(
        self,
        chunks: list[Chunk],
        inputs_by_topic: dict[str, Inputs],
        rows: dict[StoreKey, StoreRows],
        span: tuple[int, int],
        limit: int,
    ) -> None:
        """Stores a span of sequence numbers and computes its values, from about `limit` bytes of answers at once."""
        for first, last in spans_of(*span, [(c.seqs, c.answer_bytes(self._column_group)) for c in chunks], limit):
            size, slices = 0, list[list[Slice]]()
            for chunk in chunks:
                slices.append([])
                for work in chunk.column_groups[self._column_group]:
                    from_row, to_row = np.searchsorted(work.seqs, [first, last]).tolist()
                    slices[-1].append(Slice(work, from_row, to_row, size))
                    size = slices[-1][-1].answers_end
            if size > len(self._answers):
                self._answers = aligned((max(size, min(2 * size, limit // 8)),))
            probes = self._probes(chain(*slices))
            own = {
                topic: np.searchsorted(inputs.seqs, [first, last]).tolist() for topic, inputs in inputs_by_topic.items()
            }
            for key, store in self.stores.items():
                if key in rows or key in probes:
                    arrived = rows[key].between(*own[key.topic]) if key in rows else NO_ROWS
                    started = perf_counter()
                    store.advance(arrived, probes.get(key, NO_PROBES), self._answers)
                    self.seconds[key] = self.seconds.get(key, 0.0) + perf_counter() - started
            for chunk, answered in zip(chunks, slices, strict=True):
                chunk.compute(answered, self._answers, self._interpreter)

    def _probes(self, slices: Iterable[Slice]) -> dict[StoreKey, Ints]:
        """Each store's, in order."""
        by_store: dict[StoreKey, list[Ints]] = {}
        for row_slice in slices:
            probes_of = cache(partial(_probes_of, row_slice))  # Most stores on one key are probed alike.
            for lookup in row_slice.work.stage.lookups:
                probes = probes_of(lookup.key, self._first_view[id(lookup)], len(lookup.views))
                by_store.setdefault(lookup.store, []).append(probes)
        for key, parts in by_store.items():
            if len(parts) > 1:
                joined = np.concatenate(parts)
                by_store[key] = [joined[np.argsort(joined[:, PROBE_SEQ], kind="stable")]]
        return {key: parts[0] for key, parts in by_store.items()}


def _probes_of(row_slice: Slice, key: Term, first_view: int, views: int) -> Ints:
    work, own = row_slice.work, slice(row_slice.start, row_slice.end)
    answers = np.arange(row_slice.answers_at, row_slice.answers_end, work.stage.answers_width)
    probes = np.empty((len(answers), PROBE_WIDTH), np.int64)
    probes[:, PROBE_CODE], probes[:, PROBE_TIME] = work[key][own], work.times[own]
    probes[:, PROBE_SEQ], probes[:, PROBE_ANSWERS] = work.seqs[own], answers
    probes[:, PROBE_FIRST_VIEW], probes[:, PROBE_END_VIEW] = first_view, first_view + views
    return probes
