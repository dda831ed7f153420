"""The sequencer's rules for one group of topics, with plain lists and nothing cached."""

from dataclasses import dataclass, field
from math import inf

from f3.artifacts.graph.schema import TIME
from f3.processor.journal.records import OFFSET, PARTITION, read_events, read_record
from f3.processor.journal.sequencer import REPLAY_SETTLE_US


@dataclass
class Row:
    offset: int
    time: int
    place: float  # In the merge.
    floor: float
    due: int


@dataclass(eq=False)
class Partition:
    name: tuple
    wait: int
    grace: int
    rows: list = field(default_factory=list)
    next_offset: int = 0
    progress: float = -inf
    last_time: float = -inf
    quiet_until: float = -inf
    at_end: bool = False

    def add(self, offset, time, due, is_v1):
        if is_v1 or time >= self.progress:
            self.progress, self.last_time = max(self.progress, min(self.last_time, time)), time
            if self.rows and not self.wait:  # With its successor known, a wild time can be told from a true one.
                self.rows[-1].place = self.progress
        self.rows.append(Row(offset, time, time if self.wait else max(time, self.progress), self.progress, due))
        if self.wait:
            self.rows.sort(key=lambda row: row.time)

    @property
    def knows_its_first(self):
        return bool(self.rows) and (
            self.progress - self.wait >= self.rows[0].place if self.wait else len(self.rows) > 1
        )


def merged(records, specs, counts):
    """(topic, partition, offset, is_late) for each event, in order. `specs` are in the order that breaks ties."""
    partitions = {
        (spec.topic, p): Partition((spec.topic, p), spec.wait_us, spec.grace_us)
        for spec in specs
        for p in range(counts[spec.topic])
    }
    reached, watermarks, sequence = -inf, {spec.topic: -inf for spec in specs}, []
    for header, body in map(read_record, records):
        if header.kind != "ingested":
            continue
        rows = read_events(body[: header.events_bytes]).to_pylist() if header.events_bytes else []
        for part in header.parts:
            own = partitions[header.topic, part.partition]
            if part.start <= own.next_offset <= part.end:
                for row in rows:
                    if row[PARTITION] == part.partition and row[OFFSET] >= own.next_offset:
                        settle = REPLAY_SETTLE_US if max(row[TIME], reached) < header.live_from_us else 0
                        own.add(
                            row[OFFSET], row[TIME], header.clock_us + max(own.wait, settle), header.arrival_us is None
                        )
                own.next_offset, own.at_end = part.end, part.at_end
                own.quiet_until = header.clock_us if part.at_end else own.quiet_until
        for own, row in _released(list(partitions.values())):
            topic, time = own.name[0], min(row.place, own.progress)
            reached, watermarks[topic] = max(reached, time), max(watermarks[topic], time)
            sequence.append((*own.name, row.offset, row.time < max(watermarks[topic], row.floor) - own.grace))
    return sequence


def _released(everyone):
    running = everyone

    def lets_go(other, own):
        row = own.rows[0]
        if other.quiet_until >= row.due or (other in running and other.knows_its_first):
            return True
        if other is own:
            return not own.wait and (own.at_end or len(everyone) == 1)
        return other in running and other.progress - other.wait > row.place

    while holding := [one for one in running if one.rows]:
        own = min(holding, key=lambda one: one.rows[0].place)
        if all(lets_go(other, own) for other in everyone):
            yield own, own.rows.pop(0)
        else:  # Those that wait less may still pass it.
            running = [one for one in running if one.wait < own.wait]
