"""What is computed for every event of a source, before any state is touched."""

import numpy as np

from f3.artifacts.graph.schema import TIME
from f3.planner.batches import Duty, Events, Flags, Ints
from f3.planner.compile.frames import Frame
from f3.planner.compile.terms import TRUE, Term
from f3.planner.opcodes import NULL
from f3.planner.simd.arrow_columns import column_of, fill_leaf
from f3.planner.simd.interpreter import Interpreter
from f3.planner.state.store import Rows

_TRUE_BITS = TRUE.params[0]


class Intake:
    def __init__(self, plan: Frame, events: Events, interpreter: Interpreter) -> None:
        self.events, self.row_of = events, plan.row_of
        # Copies, since numba would compile every kernel again for a read-only array.
        self.times: Ints = column_of(events.table, TIME).to_numpy().copy()
        self.orders: Ints = np.array(events.order, np.int64)
        self.frame = np.empty((len(plan.row_of), len(self.times)), np.int64)
        for row, leaf in enumerate(plan.given):
            fill_leaf(leaf, events.table, self.frame[row])
        interpreter.run(plan.program, len(self.times), self.frame)

    def __getitem__(self, term: Term) -> Ints:
        values: Ints = self.frame[self.row_of[term]]
        return values

    def rows(self, key: Term, only: Term | None, shard: Term | None, duty: Duty | None) -> Rows:
        """A row that a store should not keep is given a null key."""
        tests = [] if self.events.counted is None else [self.events.counted]
        if only is not None:
            tests.append(self[only] == _TRUE_BITS)
        if shard is not None and duty is not None:
            tests.append(duty.owned[self._shards(shard, duty)])
        codes = np.where(np.logical_and.reduce(tests), self[key], NULL) if tests else self[key]
        return Rows(codes, self.times, self.orders, self.frame, 0, self.row_of)

    def triggers(self, where: Term | None, shard: Term | None, duty: Duty | None) -> Flags:
        flags = np.ones(len(self.times), bool) if self.events.triggers is None else self.events.triggers.copy()
        if where is not None:
            flags &= self[where] == _TRUE_BITS
        if duty is not None and duty.emit_from.max() > self.orders[0]:
            flags &= self.orders >= duty.emit_from[self._shards(shard, duty)]
        return flags

    def _shards(self, shard: Term | None, duty: Duty) -> Ints:
        codes = self.orders if shard is None else np.where(self[shard] == NULL, self.orders, self[shard])
        shards: Ints = codes % len(duty.owned)
        return shards
