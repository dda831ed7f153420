"""Decides, from the journal alone, how far each source's state may expire.

A source's expiry time is its watermark, held back for events that are likely still to come. No trigger within
the grace of that time finds an event missing.
"""

from collections.abc import Mapping, Sequence

from f3.artifacts.durations import SECOND_US
from f3.artifacts.graph.schema import Record, SourceSpec
from f3.planner.opcodes import NEVER
from f3.processor.journal.merge import Merge
from f3.processor.journal.records import Count, Moment

# How long a partition that is empty or behind holds back its topic's expiry.
PARTITION_HOLD_US = 600 * SECOND_US
# The bound on memory: whatever holds a topic back, it keeps no more events than this on that account.
MAX_EVENTS_HELD_BACK = 2_000_000
SAMPLES = 16


class Delayed:
    """A rising time as it stood some distance ago, on a scale such as a clock or a count of events."""

    def __init__(self, samples: Sequence[tuple[int, int]] = ()) -> None:
        self.samples = list(samples)  # Positions on the scale, and the time there.

    def advance(self, position: int, time_us: int, distance: int) -> int:
        samples = self.samples
        if len(samples) > 1 and position - samples[-2][0] < distance // SAMPLES:
            samples.pop()
        samples.append((position, time_us))
        while len(samples) > 1 and position - samples[1][0] >= distance:
            del samples[0]
        return samples[0][1] if position - samples[0][0] >= distance else -NEVER


class StoredExpiry(Record):
    time_us: Moment
    events: Count = 0
    by_clock: tuple[tuple[Moment, Moment], ...] = ()
    by_events: tuple[tuple[Count, Moment], ...] = ()


class Expiry:
    def __init__(self, stored: Mapping[str, StoredExpiry] = {}) -> None:
        # By topic. It is replaced and never changed, so micro-batches can share it.
        self.times_us: Mapping[str, int] = {topic: one.time_us for topic, one in stored.items()}
        self._events = {topic: one.events for topic, one in stored.items()}
        self._by_clock = {topic: Delayed(one.by_clock) for topic, one in stored.items()}
        self._by_events = {topic: Delayed(one.by_events) for topic, one in stored.items()}

    def stored(self) -> dict[str, StoredExpiry]:
        return {
            topic: StoredExpiry(
                time_us=self.times_us.get(topic, -NEVER),
                events=events,
                by_clock=tuple(self._by_clock[topic].samples),
                by_events=tuple(self._by_events[topic].samples),
            )
            for topic, events in self._events.items()
        }

    def count(self, topic: str, events: int) -> None:
        if topic not in self._events:
            self._events[topic], self._by_clock[topic], self._by_events[topic] = 0, Delayed(), Delayed()
        self._events[topic] += events

    def raise_to(self, times_us: Mapping[str, int]) -> None:
        if later := {topic: time for topic, time in times_us.items() if time > self.times_us.get(topic, -NEVER)}:
            self.times_us = {**self.times_us, **later}
            for topic in later:
                self.count(topic, 0)

    def advance(
        self, group: Sequence[SourceSpec], reads: Mapping[str, Sequence[str]], merge: Merge, clock_us: int
    ) -> None:
        """After a record. `reads` has, for each topic that triggers models, the other topics that those read."""
        watermarks, held = {}, {}
        for spec in group:
            self.count(topic := spec.topic, 0)
            if spec.key is None:
                watermarks[topic], slowest_us = merge.watermark_and_slowest(topic)
                waited_us = self._by_clock[topic].advance(clock_us, watermarks[topic], PARTITION_HOLD_US)
                held[topic] = max(slowest_us, waited_us)
        times_us = {}
        for spec in group:
            topic = spec.topic
            # A source that triggers lookups in this one may be behind, as a replay or a batch job is.
            readers_us = min((time for other, time in held.items() if topic in reads.get(other, ())), default=clock_us)
            # A table has no time of its own, and keeps the past versions of its rows for as long as the bound allows.
            wanted_us = -NEVER if spec.key else min(held[topic], readers_us)
            reached_us = readers_us if spec.key else watermarks[topic]
            bound_us = self._by_events[topic].advance(self._events[topic], reached_us, MAX_EVENTS_HELD_BACK)
            times_us[topic] = max(wanted_us, bound_us)
        self.raise_to(times_us)
