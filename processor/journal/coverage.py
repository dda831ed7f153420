"""Which of a source's events the journal has, and so which windows are whole."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa

from f3.artifacts.graph.schema import TIME, Record, SourceSpec
from f3.planner.batches import Ints
from f3.planner.compile.history import FOR_EVER_US, Gaps
from f3.planner.opcodes import NEVER
from f3.processor.journal.records import PARTITION, Activation, Count, Load, Moment, Time

ANY_PARTITION = -1
FIRST_EVENTS_COMPARED, STRAY_GAP_RATIO = 64, 20


class SeenTimes(Record):
    """The event times that a topic has brought so far."""

    first_us: Time
    latest_us: Time  # No later than it arrived.
    missing_until_us: dict[str, Time] = {}  # By field: the latest event that was stored without it...
    missing_before: dict[str, Count] = {}  # ...and the offset of the journal before which all such events lie.

    def lacking(self, paths: Collection[str], until_us: int, offset: int | None = None) -> "SeenTimes":
        until = {path: max(until_us, self.missing_until_us.get(path, -NEVER)) for path in paths}
        before = self.missing_before | ({} if offset is None else dict.fromkeys(paths, offset))
        return self.model_copy(update={"missing_until_us": self.missing_until_us | until, "missing_before": before})


class Losses(Record):
    """What a topic held that f3 never got. A loss ends at the first event that was left after it."""

    start_until_us: Moment = -NEVER  # The topic had lost its first offsets when f3 began to read it.
    from_us: Moment | None = None  # The times between which it has lost events since.
    until_us: Moment = -NEVER
    open_ended: dict[int, bool] = {}  # Partitions whose loss has no end yet, and whether it is of their start.
    first_offsets: dict[int, Count] = {}  # By partition, for those that f3 did not read from offset 0.
    unreadable: frozenset[int] = frozenset()  # Partitions that cannot be read for now.

    def began(self, partition: int, is_start: bool, from_us: int) -> Self:
        changes: dict[str, Any] = {"open_ended": {partition: is_start} | self.open_ended}
        if not is_start:
            changes["from_us"] = from_us if self.from_us is None else min(from_us, self.from_us)
        return self.model_copy(update=changes)

    def ended(
        self, events: pa.Table | None, at_end: Collection[int], seen: SeenTimes | None, grace_us: int, now_us: int
    ) -> Self:
        """After a record with these events, in which these partitions had no more. `seen` includes the events."""
        start_us, until_us, still_open = self.start_until_us, self.until_us, {}
        for partition, is_start in self.open_ended.items():
            times = _times_of(events, partition)
            if len(times):
                end_us = min(first_in_order(times, grace_us), now_us)
            elif partition not in at_end:
                still_open[partition] = is_start
                continue
            elif not is_start:
                end_us = now_us
            elif seen:  # Nothing is left in it, so the other partitions tell how far back the topic reaches.
                end_us = seen.first_us
            else:
                still_open[ANY_PARTITION] = is_start
                continue
            if is_start:
                start_us = max(start_us, end_us)
            else:
                until_us = max(until_us, end_us, self.from_us or -NEVER)
        return self.model_copy(update={"start_until_us": start_us, "until_us": until_us, "open_ended": still_open})


def _times_of(events: pa.Table | None, partition: int) -> Ints:
    if events is None:
        return np.empty(0, np.int64)
    times: Ints = events[TIME].to_numpy()
    return times if partition == ANY_PARTITION else times[events[PARTITION].to_numpy() == partition]


def first_in_order(times: Ints, grace_us: int) -> int:
    """The time at which a partition's first events begin, passing over any that are a late upload of older ones."""
    first = times[:FIRST_EVENTS_COMPARED]
    gaps = np.diff(np.maximum.accumulate(first))
    if len(gaps) < 2:
        return int(first[0])
    jumps = np.flatnonzero(gaps[: len(gaps) // 2] > max(grace_us, STRAY_GAP_RATIO * np.median(gaps)))
    return int(max(first[0], first[jumps[0] + 1 :].min()) if len(jumps) else first[0])


def gaps_under(activation: Activation, seen: Mapping[str, SeenTimes], losses: Mapping[str, Losses]) -> dict[str, Gaps]:
    """What the journal lacks of each source. A topic that has no losses has yet to be found."""
    return {s.topic: _gaps_of(s, seen.get(s.topic), losses.get(s.topic), activation) for s in activation.sources}


def _gaps_of(spec: SourceSpec, seen: SeenTimes | None, losses: Losses | None, activation: Activation) -> Gaps:
    topic, since_us = spec.topic, -NEVER if spec.since_us is None else spec.since_us
    loads = [load for load in activation.loads if load.topic == topic]
    intact = [load for load in loads if load.first_offset >= activation.first_offset]
    first_us = seen.first_us if seen else NEVER
    earliest_us = min([first_us, *(load.from_us for load in loads)])
    until = [_after_loads(activation.trimmed_until_us.get(topic, -NEVER), earliest_us, intact)]
    if losses is None or losses.open_ended or losses.unreadable:
        until.append(FOR_EVER_US)
    else:
        # A load may end at the very event that was left after a loss.
        until.append(_after_loads(losses.until_us, losses.from_us or -NEVER, intact, slack_us=1))
        if first_us > since_us + spec.grace_us:
            until.append(_after_loads(losses.start_until_us, since_us + spec.grace_us, intact, slack_us=1))
    missing = {
        path: _after_loads(until_us, first_us, (load for load in intact if path in load.fields))
        for path, until_us in (_after_rereads(spec, seen, activation) if seen else {}).items()
    }
    for load in loads:  # Its events have only the fields that were declared when it was made.
        for path in spec.fields.keys() - set(load.fields):
            missing[path] = max(missing.get(path, -NEVER), load.until_us - 1)
    return Gaps(
        max(until) if max(until) > since_us else -NEVER,
        {path: until_us for path, until_us in missing.items() if until_us > since_us},
    )


def _after_loads(until_us: int, from_us: int, loads: Iterable[Load], slack_us: int = 0) -> int:
    """The end of a gap. A load moves it back if it reaches it, and closes a gap that it spans."""
    for load in sorted(loads, key=lambda load: -load.until_us):
        if load.from_us <= until_us < load.until_us + slack_us:
            until_us = load.from_us - 1
    return until_us if until_us >= from_us else -NEVER


def _after_rereads(spec: SourceSpec, seen: SeenTimes, activation: Activation) -> Mapping[str, int]:
    missing = dict(seen.missing_until_us)
    for reread in activation.rereads:
        for path in missing if reread.topic == spec.topic else ():
            if reread.has(path, seen.missing_before.get(path, 0)):
                missing[path] = min(missing[path], reread.missing_until_us)
    return missing
