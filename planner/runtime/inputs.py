"""What is computed for every event of a source, before any state is touched."""

import numpy as np

from f3.artifacts.graph.schema import TIME
from f3.planner.batches import Assignment, Events, Flags, Ints
from f3.planner.compile.frames import Frame
from f3.planner.compile.terms import TRUE, Term
from f3.planner.opcodes import NULL
from f3.planner.simd.arrow_columns import column_of, fill_leaf
from f3.planner.simd.interpreter import Interpreter
from f3.planner.state.store import StoreRows

_TRUE_BITS = TRUE.params.bits


class Inputs:
    def __init__(self, plan: Frame, events: Events, interpreter: Interpreter) -> None:
        self.events, self.row_of = events, plan.row_of
        # Copies, since numba would compile every kernel again for a read-only array.
        self.times: Ints = column_of(events.table, TIME).to_numpy().copy()
        self.seqs: Ints = np.array(events.seq, np.int64)
        self.frame = np.empty((len(plan.row_of), len(self.times)), np.int64)
        for row, leaf in enumerate(plan.given):
            fill_leaf(leaf, events.table, self.frame[row])
        interpreter.run(plan.program, len(self.times), self.frame)

    def __getitem__(self, term: Term) -> Ints:
        values: Ints = self.frame[self.row_of[term]]
        return values

    def rows(self, key: Term, only: Term | None, shard: Term | None, assignment: Assignment | None) -> StoreRows:
        """A row that a store should not keep is given a null key."""
        tests = [] if self.events.counted is None else [self.events.counted]
        if only is not None:
            tests.append(self[only] == _TRUE_BITS)
        if shard is not None and assignment is not None:
            tests.append(assignment.owned[self._shards(shard, assignment)])
        codes = np.where(np.logical_and.reduce(tests), self[key], NULL) if tests else self[key]
        return StoreRows(codes, self.times, self.seqs, self.frame, 0, self.row_of)

    def triggers(self, where: Term | None, shard: Term | None, assignment: Assignment | None) -> Flags:
        flags = np.ones(len(self.times), bool) if self.events.triggers is None else self.events.triggers.copy()
        if where is not None:
            flags &= self[where] == _TRUE_BITS
        if assignment is not None and assignment.emit_from.max() > self.seqs[0]:
            flags &= self.seqs >= assignment.emit_from[self._shards(shard, assignment)]
        return flags

    def _shards(self, shard: Term | None, assignment: Assignment) -> Ints:
        codes = self.seqs if shard is None else np.where(self[shard] == NULL, self.seqs, self[shard])
        shards: Ints = codes % len(assignment.owned)
        return shards
