"""From the journal to vectors: runs each step, switches plans, and goes back when told."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from f3.artifacts.errors import F3Error
from f3.planner.batches import Duty, Events, Vectors
from f3.processor import metrics
from f3.processor.journal.reading import JournalReader
from f3.processor.journal.records import LOADED, PARTITION
from f3.processor.journal.sequencer import Step
from f3.processor.journal.served import Served
from f3.processor.kafka.reading import MissingOffset
from f3.processor.settings import Settings
from f3.processor.task.plan_cache import Plans
from f3.processor.task.progress import Progress
from f3.processor.task.restoring import restore
from f3.processor.task.rewind_buffer import Recent
from f3.processor.task.snapshots import SnapshotWriter
from f3.processor.task.state import Recipe
from f3.processor.task.warming import Warming

STEP_OUTPUT_BYTES = 32 << 20  # A transaction can end only between steps.
ITEMS_PER_EVENT = 100  # A guess, for a model with `each`.


class Computer:
    """`needed_from` is the first order that some shard may want a vector for."""

    def __init__(
        self, settings: Settings, folder: Path, plans: Plans, warming: Warming, duty: Duty, needed_from: int
    ) -> None:
        self._plans, self._warming = plans, warming
        self.sequencer, self.state = restore(settings, folder, plans, duty, needed_from)
        self.served = self.sequencer.served  # What the state's plan was built from.
        self.owned = duty.owned
        self.order = self.sequencer.order
        self.offset = self.first_offset = self.sequencer.offset
        self.caught_up = False  # It has been able to serve all that the journal held when it started.
        self.snapshots = SnapshotWriter(folder, self.order)
        # Sifting notes ids, so a step that is to be run again goes back among the sifted.
        self._unsifted: deque[Step] = deque()
        self._sifted: deque[Step] = deque()
        self._recent = Recent()
        self._expirable: Step | None = None
        self._reader = JournalReader(settings, self.sequencer)
        self._needed_at_start, self._end_at_start = needed_from, self._reader.follower.end_offset()

    @property
    def is_mid_record(self) -> bool:
        return bool(self._sifted or self._unsifted)

    @property
    def has_work(self) -> bool:
        return self.is_mid_record or self._reader.has_more

    @property
    def holds_shards_of_keys(self) -> bool:
        return any(store.sharded for store in self.state.recipe.plan.stores.values())

    def upcoming(self, timeout: float, needed_from: int) -> Step | None:
        """The step that comes next, if there is one yet. Raises MissingOffset."""
        if not self.is_mid_record:
            corrupt = self.sequencer.corrupt
            self._unsifted += self._reader.steps(0 if self.snapshots.is_busy else timeout)
            metrics.CORRUPT_RECORDS.inc(self.sequencer.corrupt - corrupt)
            if not self._unsifted and self.sequencer.served is not self.served and self.order >= needed_from:
                self._unsifted.append(self.sequencer.empty_step())
            self._note_offset()
        return next(iter(self._sifted or self._unsifted), None)

    def _note_offset(self) -> None:
        self.offset = self._unsifted[0].offset if self._unsifted else self.sequencer.offset
        if self.caught_up or self.offset < self._end_at_start:
            return
        if self.sequencer.order < self._needed_at_start:
            raise F3Error(
                f"topic {self._reader.follower.topic!r} has {self.sequencer.order} events, but "
                f"{self._needed_at_start} were served: it was deleted or truncated; "
                "start anew under another F3_NAMESPACE"
            )
        self.caught_up = self.served is self.sequencer.served

    def must_switch(self, step: Step, needed_from: int) -> bool:
        """A replay skips the plans whose vectors nobody needs, unless it has no events yet to make a switch dear."""
        is_needed = step.end > needed_from or step.start == step.end >= needed_from
        return step.served is not self.served and (is_needed or not self.state.past)

    def switch(self, served: Served) -> None:
        """Adopts the plan, or returns after a moment if its state is not warm yet."""
        serving = self.state.recipe
        recipe = Recipe(self._plans.of(served, serving.plan), served.activation.loads)
        replayed = None
        if shortfall := serving.shortfall(recipe, self.state.past):
            warmer = self._warming.claim(recipe, shortfall, self.owned)
            if warmer.offset > self.offset:
                raise MissingOffset("the journal was trimmed past this worker")
            if warmer.offset < self.offset:
                time.sleep(0.002)
                return
            replayed = warmer.state
        self._warming.drop_claimed()
        self.snapshots.cancel()
        self.state.adopt(recipe, shortfall, replayed)
        self.served, self._recent, self._expirable = served, Recent(), None

    def run_step(self, duty: Duty) -> tuple[Step, Iterator[Vectors]]:
        """Iterate the vectors to their end."""
        if not self._sifted:
            whole = self._unsifted.popleft()
            sifted = self.state.sift(whole)
            self._sifted += self._in_pieces(sifted, duty)
            if whole.end > self._needed_at_start:
                _count(whole, sifted)
            self._note_offset()
        step = self._sifted.popleft()
        self._recent.add(step)
        self.order = step.end
        return step, self.state.run(step, duty)

    def _in_pieces(self, step: Step, duty: Duty) -> list[Step]:
        width = sum(one.width * (ITEMS_PER_EVENT if one.each else 1) for one in self.state.recipe.plan.passes)
        size = max(STEP_OUTPUT_BYTES // (4 * width + 1), 16)
        if step.end - step.start <= size or step.end <= duty.emit_from.min():
            return [step]
        return [step.between(start, end) for start, end in pairwise([*range(step.start, step.end, size), step.end])]

    def settle(self, order: int) -> None:
        """Every shard has committed up to this order, so the state will not have to go back before it."""
        self._expirable = self._recent.settle(order) or self._expirable
        if self._expirable and not self.snapshots.is_busy:
            self.state.expire(self._expirable.frontiers, self._expirable.end)
            self._expirable = None

    def rewind(self, order: int) -> bool:
        """Goes back to an order or a little before. False if that takes a new Computer."""
        if order >= self.order:
            return True
        steps = self._recent.take_back_to(order)
        # A step whose plan was skipped has left nothing behind that its vectors could be made from.
        if steps is None or steps[-1].served is not self.served:
            return False
        self.snapshots.cancel()
        self.order = steps[0].start
        self.state.engine.forget(self.order)
        self._sifted.extendleft(reversed(steps))
        return True

    def start_snapshot(self) -> bool:
        """Only between records, and only if there is something new to save."""
        is_at_rest = not self.is_mid_record and self.served is self.sequencer.served
        return is_at_rest and self.snapshots.start(self.sequencer, self.state, self.owned)

    def progress(self) -> Progress:
        sequencer, merge, settled = self.sequencer, self.sequencer.merge, self._recent.settled
        return Progress(
            offset=self.offset,
            settled=settled if settled and settled.served is self.served else None,
            caught_up=self.caught_up,
            served=sequencer.served,
            recipe=self.state.recipe if self.served is sequencer.served else None,
            past=self.state.past,
            owned=self.owned,
            topic_ids=sequencer.topic_ids,
            inputs=merge.inputs.copy(),
            inputs_of=merge.inputs_of,
            surplus=merge.surplus(),
            seen=dict(sequencer.seen),
            loads=tuple(sequencer.loads),
            clock_us=sequencer.clock_us,
            awaited_until_us=sequencer.awaited_until_us(),
            discontinuities=sequencer.discontinuities,
        )

    def close(self) -> None:
        self.snapshots.cancel()
        self._warming.drop_claimed()
        self._reader.close()


def _count(whole: Step, sifted: Step) -> None:
    for topic, events in sifted.batch.items():
        metrics.EVENTS.labels(topic).inc(len(events.order))
        if len(events.order) < len(whole.batch[topic].order):
            metrics.DUPLICATES.labels(topic).inc(_from_kafka(whole.batch[topic]) - _from_kafka(events))


def _from_kafka(events: Events) -> int:
    return int(np.count_nonzero(events.table[PARTITION].to_numpy() != LOADED))
