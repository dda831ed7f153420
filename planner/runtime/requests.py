"""Computes one model's vectors for requests, with the engine's own programs and stores, and stores nothing.

A request is often a single row, so whatever does not depend on it is prepared: a call is a few kernels in a row.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from f3.planner.batches import Ints
from f3.planner.compile.frames import is_leaf
from f3.planner.compile.plan import Pass
from f3.planner.compile.program import Program, compile_program
from f3.planner.compile.stages import Lookup, Stage
from f3.planner.compile.terms import StoreKey, Term, inputs_first
from f3.planner.opcodes import BLOCK, ROW_SEQ, Op
from f3.planner.simd.arrays import aligned, zeroed
from f3.planner.simd.jit import brief_kernel, entry_point, wide
from f3.planner.simd.steps import run_steps
from f3.planner.state.btree import NONE
from f3.planner.state.keys import PROBE_WIDTH
from f3.planner.state.requests import LOOKUP, OWN_ROW, LookupArrays, ask_series, ask_totals
from f3.planner.state.store import Store

HEAD_ROWS = OWN_ROW + 1
SLICE_BYTES, MAX_SLICE_ROWS = 1 << 20, 2 * BLOCK  # The stores' answers for a slice stay in the processor's cache.
_NO_FRAME = np.empty((0, 0), np.int64)
_NO_VALUES = np.empty(0, np.float32)


class RequestRunner:
    """For one thread at a time, while the stores stand still. Call `refresh` after they have changed."""

    def __init__(self, plan: Pass, stores: Mapping[StoreKey, Store]) -> None:
        events, *items = plan.stages
        self._width = plan.width
        own = [stores[one.store] for stage in plan.stages for one in stage.lookups if one.store.topic == plan.topic]
        stored = [term for store in own for term in (store.plan.key, store.key.only, *store.plan.columns) if term]
        self.counts_itself = bool(own)
        # The stage's own rows lie together, with its leaves first. What only a stored row needs lies around them.
        before = [t for t in inputs_first(stored, is_leaf) if is_leaf(t) and t not in events.frame.row_of]
        terms = dict.fromkeys([*before, *events.frame.row_of, *stored])
        row_of = {term: row for row, term in enumerate(terms, HEAD_ROWS)}
        self.leaves = [*before, *events.frame.given]
        loads = {leaf: (Op.load_column, row_of[leaf]) for leaf in self.leaves}
        keys = compile_program(loads, [(t, (Op.store_column, row_of[t])) for t in terms if not (t in loads or t.reads)])
        self._height, self._keys = HEAD_ROWS + len(terms), _Steps(keys)
        self._events = _Stage(events, HEAD_ROWS + len(before), 0 if items else self._width, stores, plan.topic, row_of)
        self._stages, self.item_leaves = [self._events], list[Term]()
        for stage in items:
            self._stages.append(_Stage(stage, HEAD_ROWS, self._width, stores, plan.topic, row_of))
            item_row_of = {term: HEAD_ROWS + row for term, row in stage.frame.row_of.items()}
            self.item_leaves = [term for term in stage.frame.given if term.per_item]
            shared = [term for term in stage.frame.given if not term.per_item]
            self._item_height, self._item_keys = HEAD_ROWS + len(item_row_of), _Steps(stage.frame.program)
            self._item_rows = np.array([item_row_of[term] for term in self.item_leaves], np.int64)
            self._shared_from = np.array([*range(HEAD_ROWS), *(row_of[term] for term in shared)])
            self._shared_to = np.array([*range(HEAD_ROWS), *(item_row_of[term] for term in shared)])
        self.refresh()

    def refresh(self) -> None:
        for stage in self._stages:
            stage.refresh()

    def run(
        self, cells: Sequence[int], count: int, item_cells: Sequence[int] = (), counts: Ints | None = None
    ) -> NDArray[np.float32]:
        """A row of values for each of `count` requests or, with `counts`, for each of their items.

        `cells` has the requests' TIME_ROW, their OWN_ROW, then each of `leaves`. `item_cells` has `item_leaves`.
        """
        flat = np.empty(self._height * count, np.int64)
        flat[: len(cells)] = cells
        requests = flat.reshape(self._height, count)
        self._keys.run(requests, 0, count)
        values = self._events.run(requests, requests, count)
        if counts is None:
            return values
        shared = requests.take(self._shared_from, axis=0).repeat(counts, axis=1)
        total = shared.shape[1]
        items = np.empty((self._item_height, total), np.int64)
        items[self._shared_to] = shared
        items[self._item_rows] = np.array(item_cells, np.int64).reshape(len(self._item_rows), total)
        self._item_keys.run(items[HEAD_ROWS:], 0, total)
        return self._stages[1].run(requests, items, total)


class _Steps:
    """A program with its buffers."""

    def __init__(self, program: Program, cells: Ints = _NO_FRAME, width: int = 0) -> None:
        buffer = zeroed((max(program.slots, 1), BLOCK), np.float64)
        staged = aligned((width, BLOCK), np.float32)
        self._arrays = program.steps, program.constants, buffer, buffer.view(np.int64), cells, staged
        self._run = entry_point(_run_steps, self._arrays, _NO_FRAME, 0, 0, _NO_VALUES)

    def run(self, frame: Ints, first: int, count: int, values: NDArray[np.float32] = _NO_VALUES) -> None:
        self._run(self._arrays, frame, first, count, values)


@brief_kernel
def _run_steps(arrays: Any, frame: Any, first: int, count: int, values: Any) -> None:
    steps, constants, buffer, bits, cells, staged = arrays
    stride = wide(count == 1)  # A lone row needs no transposing.
    run_steps(steps, constants, buffer, bits, frame, first, cells, values[first * len(staged) :], stride, staged, count)


class _Stage:
    """A stage whose rows of the frame begin at `first_row`, and which emits `width` values."""

    def __init__(
        self,
        stage: Stage,
        first_row: int,
        width: int,
        stores: Mapping[StoreKey, Store],
        topic: str,
        request_row_of: Mapping[Term, int],
    ) -> None:
        self._first_row, self._width = first_row, width
        self._size = size = max(min(SLICE_BYTES // (8 * stage.answers_width), MAX_SLICE_ROWS), 1)
        answers = aligned((size * stage.answers_width,))
        self._steps = _Steps(stage.program, answers.view(np.int64).reshape(size, -1), width)
        scratch = np.empty((size, PROBE_WIDTH), np.int64), np.empty((2, size + 1), np.int32), answers
        self._lookups: list[tuple[Callable[..., None], Store, LookupArrays]] = []
        for lookup in stage.lookups:
            store = stores[lookup.store]
            own_row_of = request_row_of if lookup.store.topic == topic else {}
            described = _describe(lookup, store, stage, first_row, own_row_of)
            arrays = LookupArrays(*described, *scratch)
            ask = ask_totals if lookup.store.kind == "totals" else ask_series
            call = entry_point(ask, *store.arrays_for_requests(), arrays, _NO_FRAME, _NO_FRAME, 0, 0)
            self._lookups.append((call, store, arrays))

    def refresh(self) -> None:
        self._calls: list[Any] = [(call, *store.arrays_for_requests(), arrays) for call, store, arrays in self._lookups]

    def run(self, requests: Ints, frame: Ints, count: int) -> NDArray[np.float32]:
        values, own, size = np.empty(count * self._width, np.float32), frame[self._first_row :], self._size
        for first in range(0, count, size):
            some = min(size, count - first)
            for call, btrees, of_kind, views, blanks, arrays in self._calls:
                call(btrees, of_kind, views, blanks, arrays, requests, frame, first, some)
            self._steps.run(own, first, some, values)
        return values.reshape(count, self._width)


def _describe(
    lookup: Lookup, store: Store, stage: Stage, first_row: int, own_row_of: Mapping[Term, int]
) -> tuple[np.ndarray, Ints, Ints]:
    """The first three of its LookupArrays. `own_row_of` is empty if the store is of another source."""
    key = first_row + stage.frame.row_of[lookup.key]
    own = [own_row_of.get(term, NONE) if term else NONE for term in (store.plan.key, store.key.only)]
    sources = np.full(max(store.column_of.values(), default=ROW_SEQ) + 1, NONE)
    for term, column in store.column_of.items():
        sources[column] = own_row_of.get(term, NONE)
    described = np.array([(*store.view_range(lookup.views), stage.answers_width, key, *own)], LOOKUP)
    return described, sources, np.zeros((1, len(sources)), np.int64)
