"""Takes one pass's triggers to their vectors, a chunk at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from f3.artifacts.graph.schema import list_of
from f3.planner.batches import Duty, Ints, Vectors
from f3.planner.compile.plan import Pass
from f3.planner.compile.stages import Stage
from f3.planner.compile.terms import Term
from f3.planner.runtime.inputs import Intake
from f3.planner.simd.arrow_columns import column_of, fill_leaf
from f3.planner.simd.interpreter import Interpreter


class Triggers:
    """The events of an intake that some model of a pass wants a vector for."""

    def __init__(self, plan: Pass, intake: Intake, duty: Duty | None) -> None:
        self.plan, self.intake = plan, intake
        self.wanted_by = [intake.triggers(plan.where, output.shard, duty) for output in plan.outputs]
        self.rows = np.flatnonzero(np.logical_or.reduce(self.wanted_by))
        self.orders = intake.orders[self.rows]
        self.counts = np.ones(len(self.rows), np.int64)  # Of rows in each vector.
        if plan.each:
            table = intake.events.table
            path = next(name for name in table.column_names if list_of(name) == plan.each)
            self.counts = column_of(table, path).value_lengths().fill_null(0).to_numpy().astype(np.int64)[self.rows]

    def chunk_bytes(self) -> Ints:
        """What each takes in frames and values."""
        per_event, *per_item = (
            8 * sum(len(s.frame.row_of) for s in alike) for alike in zip(*self.plan.strands, strict=True)
        )
        return per_event + self.counts * (sum(per_item) + 4 * self.plan.width)


@dataclass(slots=True)
class Work:
    """One stage's events, or items, in a chunk."""

    stage: Stage
    times: Ints
    orders: Ints
    frame: Ints

    @staticmethod
    def begin(stage: Stage, times: Ints, orders: Ints) -> "Work":
        return Work(stage, times, orders, np.empty((len(stage.frame.row_of), len(times)), np.int64))

    def __getitem__(self, term: Term) -> Ints:
        values: Ints = self.frame[self.stage.frame.row_of[term]]
        return values


@dataclass(frozen=True, slots=True)
class Stretch:
    """The part of a work that the stores answer at once, and where they put the answers."""

    work: Work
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
        plan, intake, rows = triggers.plan, triggers.intake, triggers.rows[start:end]
        unbroken = rows[-1] - rows[0] == len(rows) - 1
        self._rows = slice(rows[0], rows[-1] + 1) if unbroken else rows
        table = intake.events.table
        self._table = table.slice(rows[0], len(rows)) if unbroken else table.take(rows)
        self._counts = triggers.counts[start:end]
        self.orders = intake.orders[self._rows]
        self.strands = [self._begin(stages, interpreter) for stages in plan.strands]
        # From Arrow's pool, which reuses freed memory: fresh pages can cost as much as computing the values.
        count = int(self._counts.sum())
        flat = np.frombuffer(pa.allocate_buffer(4 * count * plan.width), np.float32)
        # Rows are written whole, so strands could not share them.
        self._values = flat.reshape((count, plan.width), order="F" if column_major or len(plan.strands) > 1 else "C")

    def _begin(self, stages: list[Stage], interpreter: Interpreter) -> list[Work]:
        intake = self._triggers.intake
        events = Work.begin(stages[0], intake.times[self._rows], self.orders)
        for leaf in events.stage.frame.given:
            events[leaf][:] = intake[leaf][self._rows]
        interpreter.run(events.stage.frame.program, len(events.times), events.frame)
        if len(stages) == 1:
            return [events]
        items = Work.begin(stages[1], events.times.repeat(self._counts), events.orders.repeat(self._counts))
        for term in items.stage.frame.given:
            if term.per_item:
                fill_leaf(term, self._table, items[term])
            elif not term.reads:
                items[term][:] = events[term].repeat(self._counts)
        interpreter.run(items.stage.frame.program, len(items.times), items.frame)
        return [events, items]

    def answer_bytes(self, strand: int) -> Ints:
        per_event, *per_item = (8 * work.stage.answers_width for work in self.strands[strand])
        return per_event + self._counts * sum(per_item)

    def compute(self, stretches: list[Stretch], answers: np.ndarray, interpreter: Interpreter) -> None:
        """Takes a stretch of each of one strand's works, for the same events."""
        first = stretches[0]
        for stretch in stretches:
            work, start, end = stretch.work, stretch.start, stretch.end
            for term in work.stage.frame.given if stretch is not first else ():
                if term.reads:  # The event's own value, now that it is known.
                    work[term][start:end] = first.work[term][first.start : first.end].repeat(
                        self._counts[first.start : first.end]
                    )
            cells = (
                answers[stretch.answers_at : stretch.answers_end].view(np.int64).reshape(-1, work.stage.answers_width)
            )
            values = self._values[start:end] if stretch is stretches[-1] else self._values[:0]
            interpreter.run(work.stage.program, end - start, work.frame, start, cells, values)

    def vectors(self, warm_from: Ints) -> Iterator[Vectors]:
        values, times, plan = self._values, self.strands[0][-1].times, self._triggers.plan
        if values.size and times.min() < warm_from.max():
            values[times[:, None] < warm_from] = np.nan
        ends = accumulate(len(output.columns) for output in plan.outputs)
        for output, wanted, end in zip(plan.outputs, self._triggers.wanted_by, ends, strict=True):
            own, flags = values[:, end - len(output.columns) : end], wanted[self._rows]
            table, orders, counts = self._table, self.orders, self._counts
            if not flags.all():
                own, table = own[flags.repeat(counts)], table.filter(pa.array(flags))
                orders, counts = orders[flags], counts[flags]
            if len(orders):
                yield Vectors(output.layout, table, orders, own, counts if plan.each else None)


def spans_of(start: int, end: int, weighed: list[tuple[Ints, Ints]], limit: int) -> Iterable[tuple[int, int]]:
    """Cuts the orders from `start` to `end` so that each span's weights come to about the limit."""
    total = sum(int(weights.sum()) for _, weights in weighed)
    if total <= limit:
        return [(start, end)]
    orders, weights = (np.concatenate(parts) for parts in zip(*weighed, strict=True))
    rising = np.argsort(orders, kind="stable")
    cuts = np.searchsorted(np.cumsum(weights[rising]), np.linspace(0, total, total // limit + 2)[1:-1])
    return pairwise([start, *sorted(set(orders[rising[cuts]].tolist())), end])
