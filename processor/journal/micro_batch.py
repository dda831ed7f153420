"""The unit in which a task takes events from the journal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from f3.planner.batches import Batch, Events, Ints, LateSpan
from f3.planner.compile.history import Gaps
from f3.processor.journal.served import Served


@dataclass(frozen=True, slots=True)
class MicroBatch:
    """The events that some consecutive records released from the merge. Those of a load may not trigger."""

    offset: int  # Of the first of those records.
    start: int  # Sequence numbers.
    end: int
    by_topic: Batch
    dead: list[tuple[str, Events]]
    served: Served
    gaps: Mapping[str, Gaps]
    expiry_us: Mapping[str, int]  # By topic: the time by which state may be expired afterwards.
    late_spans: Sequence[LateSpan] = ()
    late: Ints | None = None  # The sequence numbers of the events to report as late, if there are any.

    def between(self, start: int, end: int) -> "MicroBatch":
        """By sequence number. Only the last part of a micro-batch lets state expire."""

        def cut(events: Events) -> Events:
            return events.between(*np.searchsorted(events.seq, [start, end]))

        batch = {topic: part for topic, events in self.by_topic.items() if len((part := cut(events)).seq)}
        dead = [(topic, part) for topic, events in self.dead if len((part := cut(events)).seq)]
        expiry_us = self.expiry_us if end == self.end else {}
        return replace(self, start=start, end=end, by_topic=batch, dead=dead, expiry_us=expiry_us)
