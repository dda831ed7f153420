"""Takes one pass's triggers to their vectors, a chunk at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from f3.artifacts.graph.schema import list_of
from f3.planner.batches import Assignment, Ints, LateSpan, Vectors
from f3.planner.compile.plan import Pass
from f3.planner.compile.stages import Stage
from f3.planner.compile.terms import Term
from f3.planner.runtime.inputs import Inputs
from f3.planner.runtime.nulls import NullMask
from f3.planner.simd.arrow_columns import column_of, fill_leaf
from f3.planner.simd.interpreter import Interpreter


class Triggers:
    """The events of an intake that some model of a pass wants a vector for."""

    def __init__(self, plan: Pass, inputs: Inputs, assignment: Assignment | None) -> None:
        self.plan, self.inputs = plan, inputs
        self.wanted_by = [inputs.triggers(plan.where, output.shard, assignment) for output in plan.outputs]
        self.rows = np.flatnonzero(np.logical_or.reduce(self.wanted_by))
        self.seqs = inputs.seqs[self.rows]
        self.counts = np.ones(len(self.rows), np.int64)  # Of rows in each vector.
        if plan.each:
            table = inputs.events.table
            path = next(name for name in table.column_names if list_of(name) == plan.each)
            self.counts = column_of(table, path).value_lengths().fill_null(0).to_numpy().astype(np.int64)[self.rows]

    def chunk_bytes(self) -> Ints:
        """What each takes in frames and values."""
        per_event, *per_item = (
            8 * sum(len(s.frame.row_of) for s in alike) for alike in zip(*self.plan.column_groups, strict=True)
        )
        return per_event + self.counts * (sum(per_item) + 4 * self.plan.width)


@dataclass(slots=True)
class StageRows:
    """One stage's events, or items, in a chunk."""

    stage: Stage
    times: Ints
    seqs: Ints
    frame: Ints

    @staticmethod
    def begin(stage: Stage, times: Ints, seqs: Ints) -> "StageRows":
        return StageRows(stage, times, seqs, np.empty((len(stage.frame.row_of), len(times)), np.int64))

    def __getitem__(self, term: Term) -> Ints:
        values: Ints = self.frame[self.stage.frame.row_of[term]]
        return values


@dataclass(frozen=True, slots=True)
class Slice:
    """The part of a work that the stores answer at once, and where they put the answers."""

    work: StageRows
    start: int
    end: int
    answers_at: int

    @property
    def answers_end(self) -> int:
        return self.answers_at + (self.end - self.start) * self.work.stage.answers_width


class Chunk:
    """Building one computes its keys. Its values are then computed a stretch at a time."""

    def __init__(self, triggers: Triggers, start: int, end: int, interpreter: Interpreter, column_major: bool) -> None:
        self._triggers = triggers
        plan, inputs, rows = triggers.plan, triggers.inputs, triggers.rows[start:end]
        unbroken = rows[-1] - rows[0] == len(rows) - 1
        self._rows = slice(rows[0], rows[-1] + 1) if unbroken else rows
        table = inputs.events.table
        self._table = table.slice(rows[0], len(rows)) if unbroken else table.take(rows)
        self._counts = triggers.counts[start:end]
        self.seqs = inputs.seqs[self._rows]
        self.column_groups = [self._begin(stages, interpreter) for stages in plan.column_groups]
        # From Arrow's pool, which reuses freed memory: fresh pages can cost as much as computing the values.
        count = int(self._counts.sum())
        flat = np.frombuffer(pa.allocate_buffer(4 * count * plan.width), np.float32)
        # Rows are written whole, so column groups could not share them.
        self._values = flat.reshape(
            (count, plan.width), order="F" if column_major or len(plan.column_groups) > 1 else "C"
        )

    def _begin(self, stages: list[Stage], interpreter: Interpreter) -> list[StageRows]:
        inputs = self._triggers.inputs
        events = StageRows.begin(stages[0], inputs.times[self._rows], self.seqs)
        for leaf in events.stage.frame.given:
            events[leaf][:] = inputs[leaf][self._rows]
        interpreter.run(events.stage.frame.program, len(events.times), events.frame)
        if len(stages) == 1:
            return [events]
        items = StageRows.begin(stages[1], events.times.repeat(self._counts), events.seqs.repeat(self._counts))
        for term in items.stage.frame.given:
            if term.per_item:
                fill_leaf(term, self._table, items[term])
            elif not term.reads:
                items[term][:] = events[term].repeat(self._counts)
        interpreter.run(items.stage.frame.program, len(items.times), items.frame)
        return [events, items]

    def answer_bytes(self, column_group: int) -> Ints:
        per_event, *per_item = (8 * work.stage.answers_width for work in self.column_groups[column_group])
        return per_event + self._counts * sum(per_item)

    def compute(self, slices: list[Slice], answers: np.ndarray, interpreter: Interpreter) -> None:
        """Takes a stretch of each of one column group's works, for the same events."""
        first = slices[0]
        for row_slice in slices:
            work, start, end = row_slice.work, row_slice.start, row_slice.end
            for term in work.stage.frame.given if row_slice is not first else ():
                if term.reads:  # The event's own value, now that it is known.
                    work[term][start:end] = first.work[term][first.start : first.end].repeat(
                        self._counts[first.start : first.end]
                    )
            cells = (
                answers[row_slice.answers_at : row_slice.answers_end]
                .view(np.int64)
                .reshape(-1, work.stage.answers_width)
            )
            values = self._values[start:end] if row_slice is slices[-1] else self._values[:0]
            interpreter.run(work.stage.program, end - start, work.frame, start, cells, values)

    def vectors(self, null_mask: NullMask, late_spans: Sequence[LateSpan]) -> Iterator[Vectors]:
        values, rows, plan = self._values, self.column_groups[0][-1], self._triggers.plan
        null_mask.apply(values, rows.times, rows.seqs, late_spans)
        ends = accumulate(len(output.columns) for output in plan.outputs)
        for output, wanted, end in zip(plan.outputs, self._triggers.wanted_by, ends, strict=True):
            own, flags = values[:, end - len(output.columns) : end], wanted[self._rows]
            table, seqs, counts = self._table, self.seqs, self._counts
            if not flags.all():
                own, table = own[flags.repeat(counts)], table.filter(pa.array(flags))
                seqs, counts = seqs[flags], counts[flags]
            if len(seqs):
                yield Vectors(output.layout, table, seqs, own, counts if plan.each else None)


def spans_of(start: int, end: int, weighed: list[tuple[Ints, Ints]], limit: int) -> Iterable[tuple[int, int]]:
    """Cuts the sequence numbers from `start` to `end` so that each span's weights come to about the limit."""
    total = sum(int(weights.sum()) for _, weights in weighed)
    if total <= limit:
        return [(start, end)]
    seqs, weights = (np.concatenate(parts) for parts in zip(*weighed, strict=True))
    rising = np.argsort(seqs, kind="stable")
    cuts = np.searchsorted(np.cumsum(weights[rising]), np.linspace(0, total, total // limit + 2)[1:-1])
    return pairwise([start, *sorted(set(seqs[rising[cuts]].tolist())), end])
