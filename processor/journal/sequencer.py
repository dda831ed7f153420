"""Turns the journal into one numbered sequence of events. Every reader gets the same: nothing here reads a clock."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import xxhash

from f3.artifacts.durations import SECOND_US
from f3.artifacts.graph.schema import TIME, SourceSpec
from f3.planner.batches import Batch, Events, Flags, Ints
from f3.planner.compile.history import Gaps
from f3.planner.opcodes import NEVER
from f3.processor.journal.columns import absent_fields
from f3.processor.journal.coverage import SeenTimes, gaps_of
from f3.processor.journal.event_buffer import EventBuffer
from f3.processor.journal.merge import Merge
from f3.processor.journal.records import (
    LOADED,
    OFFSET,
    PARTITION,
    Activation,
    Corrupt,
    History,
    Identity,
    Ingested,
    Load,
    read_dead_letters,
    read_events,
    read_record,
)
from f3.processor.journal.served import Served, unpack_artifacts

# In a replay a moment of lag is hours of event time, so a partition must stay quiet this long to count as idle.
REPLAY_SETTLE_US = SECOND_US
EVENTS_PER_MICRO_BATCH = 32_768

log = logging.getLogger("f3.journal")


@dataclass(frozen=True, slots=True)
class MicroBatch:
    """What some consecutive records let go. Events that may not trigger are late, or came from a load."""

    offset: int  # Of the first of those records.
    start: int  # Sequence numbers.
    end: int
    by_topic: Batch
    dead: list[tuple[str, Events]]
    served: Served
    gaps: Mapping[str, Gaps]
    watermarks: Mapping[str, int]  # After it. No later trigger is more than its grace behind its topic's.

    def between(self, start: int, end: int) -> "MicroBatch":
        """By sequence number. Only the micro-batch's last part has its watermarks."""

        def cut(events: Events) -> Events:
            return events.between(*np.searchsorted(events.seq, [start, end]))

        batch = {topic: part for topic, events in self.by_topic.items() if len((part := cut(events)).seq)}
        dead = [(topic, part) for topic, events in self.dead if len((part := cut(events)).seq)]
        watermarks = self.watermarks if end == self.end else {}
        return replace(self, start=start, end=end, by_topic=batch, dead=dead, watermarks=watermarks)


@dataclass(slots=True)
class _Pending:
    offset: int
    start: int
    ids: list[Ints] = field(default_factory=list)
    seqs: list[Ints] = field(default_factory=list)
    triggers: list[Flags] = field(default_factory=list)
    dead: list[tuple[str, Events]] = field(default_factory=list)
    loaded: Batch = field(default_factory=dict)  # A micro-batch of its own, with whatever fields the load has.


class Sequencer:
    def __init__(self) -> None:
        self.offset = 0  # Of the next record.
        self.last_digest = 0  # Of the one before it.
        self.seq = 0
        self.clock_us = -NEVER
        self.served = Served()
        self.specs: dict[str, SourceSpec] = {}  # The latest declaration of every topic that there has been.
        self.topic_ids: dict[str, tuple[str, ...]] = {}  # Of all the topics that have had each name, oldest first.
        self.seen: dict[str, SeenTimes] = {}
        self.loads: list[Load] = []  # All that were completed, activated or not.
        self.due_us: dict[str, int] = {}  # By topic: the clock at which the last of its events stops waiting.
        self.merge, self.buffer = Merge(), EventBuffer()
        self.gaps: dict[str, Gaps] = {}
        self.discontinuities = 0  # Records that skipped offsets, which makes their writer go back.
        self.corrupt = 0
        self._pending = _Pending(0, 0)

    def read(self, records: Iterable[tuple[int, bytes | None]]) -> Iterator[MicroBatch]:
        """Takes offsets and values. While a micro-batch is being handled, the sequencer stands at its end."""
        self._pending = _Pending(self.offset, self.seq)
        for offset, value in records:
            try:
                yield from self._apply(offset, value)
            except Corrupt as error:
                self.corrupt += 1
                log.error("skipped the journal's record at offset %d: %s", offset, error)
            self.offset, self.last_digest = offset + 1, digest_of(value)
            if self._pending.loaded or self.seq - self._pending.start >= EVENTS_PER_MICRO_BATCH:
                yield from self._cut()
        yield from self._cut()

    def _apply(self, offset: int, value: bytes | None) -> Iterator[MicroBatch]:
        header, body = read_record(value)
        if isinstance(header, Activation):
            if self.served.accepts(header):
                served = self.served.after(offset, header, unpack_artifacts(body))
                yield from self._cut()
                self.activate(served)
                for group in header.groups:
                    self._emit(*self.merge.release(group[0]))
        elif isinstance(header, Identity):
            self._identify(header)
        elif isinstance(header, Load):
            self.loads.append(header)
        elif isinstance(header, History):
            table = read_events(body)
            if (table[PARTITION].to_numpy() != LOADED).any():
                raise Corrupt("its history claims to come from a partition")
            if len(table):
                yield from self._cut()
                self.specs.setdefault(header.source.topic, header.source)
                events = Events(table, self._number(len(table)), np.zeros(len(table), bool))
                self._pending.loaded = {header.source.topic: events}
        elif header.topic in self.served.ingested and header.topic_id == current_id(self.topic_ids, header.topic):
            yield from self._ingest(header, body)

    def _identify(self, header: Identity) -> None:
        topic, known = header.topic, self.topic_ids.get(header.topic, ())
        if header.replaces == current_id(self.topic_ids, topic) and header.id not in known:
            self.topic_ids = self.topic_ids | {topic: (*known, header.id)}
            self.merge.expect(topic, header.partitions)
            if known:
                self.merge.restart(topic)

    def activate(self, served: Served) -> None:
        for topic, spec in served.sources.items():
            if topic in self.seen and topic in self.specs:
                known = self.specs[topic].fields
                new = [path for path, kind in spec.fields.items() if known.get(path) != kind]
                self.seen[topic] = self.seen[topic].lacking(new, self.seen[topic].latest_us)
        self.served, self.specs = served, self.specs | served.sources
        self.merge.regroup(self.specs, served.activation.groups)
        for topic in served.ingested:
            self.merge.expect(topic, served.activation.partitions.get(topic, 0))
        self.gaps = self._find_gaps()

    def awaited_until_us(self) -> dict[str, int]:
        """For each topic whose group holds events: the clock until which word of its being quiet would free some."""
        awaited: dict[str, int] = {}
        for group in self.served.activation.groups if self.merge.held else ():
            if self.merge.is_holding(group[0]):
                awaited |= dict.fromkeys(group, max(self.due_us.get(topic, -NEVER) for topic in group))
        return awaited

    def empty_micro_batch(self) -> MicroBatch:
        return MicroBatch(self.offset, self.seq, self.seq, {}, [], self.served, self.gaps, dict(self.merge.watermarks))

    def _find_gaps(self) -> dict[str, Gaps]:
        return {topic: gaps_of(topic, self.seen.get(topic), self.served.activation) for topic in self.served.sources}

    def _ingest(self, header: Ingested, body: memoryview) -> Iterator[MicroBatch]:
        topic, merge = header.topic, self.merge
        events = read_events(body[: header.events_bytes]) if header.events_bytes else None
        dead = read_dead_letters(body[header.events_bytes :]) if len(body) > header.events_bytes else None
        if any(part.partition >= header.partitions for part in header.parts):
            raise Corrupt("it names a partition that its topic does not have")
        merge.expect(topic, header.partitions)
        inputs = merge.inputs_of.get(topic, np.empty(0, np.int64))
        # Only rows that continue their partition count, so a repeat from a former owner is harmless.
        wanted_from = np.full(len(inputs) + 1, NEVER)
        for part in header.parts:
            next_offset = merge.inputs[inputs[part.partition]]["next_offset"]
            self.discontinuities += part.start > next_offset
            if part.start <= next_offset <= part.end:
                wanted_from[part.partition] = next_offset
        events, dead = _from_offsets(events, wanted_from), _from_offsets(dead, wanted_from)
        if events is not None:
            yield from self._note_coverage(topic, events)
            self._hold(header, events, inputs)
        if dead is not None:
            self._pending.dead.append((topic, Events(dead, self._number(len(dead)))))
        self.clock_us = max(self.clock_us, header.clock_us)
        for part in header.parts:
            if wanted_from[part.partition] != NEVER:
                source = merge.inputs[inputs[part.partition]]
                source["next_offset"], source["at_end"] = part.end, part.at_end
                if part.at_end:
                    source["quiet_until"] = max(source["quiet_until"], header.clock_us)
        self._emit(*merge.release(topic))

    def _note_coverage(self, topic: str, events: pa.Table) -> Iterator[MicroBatch]:
        times = events[TIME].to_numpy()
        first_us, latest_us = int(times.min()), int(times.max())
        is_earliest = topic not in self.seen or first_us < self.seen[topic].first_us
        before = self.seen.get(topic) or SeenTimes(first_us=first_us, latest_us=latest_us)
        update = {"first_us": min(first_us, before.first_us), "latest_us": max(latest_us, before.latest_us)}
        self.seen[topic] = before.model_copy(update=update)
        if absent := absent_fields(events, self.specs[topic]):  # Its writer had yet to hear of a new field.
            self.seen[topic] = self.seen[topic].lacking(absent, latest_us)
        if (absent or is_earliest) and (gaps := self._find_gaps()) != self.gaps:
            yield from self._cut()
            self.gaps = gaps

    def _hold(self, header: Ingested, events: pa.Table, inputs: Ints) -> None:
        times = events[TIME].to_numpy().copy()
        wait_us = self.specs[header.topic].wait_us
        # Once the merge has reached the present, an old event is merely late, and must not hold up those behind it.
        is_replayed = np.maximum(times, self.merge.watermarks[header.topic]) < header.live_from_us
        dues = header.clock_us + np.where(is_replayed, max(wait_us, REPLAY_SETTLE_US), wait_us)
        self.due_us[header.topic] = max(self.due_us.get(header.topic, -NEVER), int(dues.max()))
        self.merge.hold(self.buffer.put(header.topic, events), inputs[events[PARTITION].to_numpy()], times, dues)

    def _number(self, count: int) -> Ints:
        self.seq += count
        return np.arange(self.seq - count, self.seq)

    def _emit(self, ids: Ints, late: Flags) -> None:
        if len(ids):
            self._pending.ids.append(ids)
            self._pending.seqs.append(self._number(len(ids)))
            self._pending.triggers.append(~late)

    def _cut(self) -> Iterator[MicroBatch]:
        pending, self._pending = self._pending, _Pending(self.offset, self.seq)
        if pending.start == self.seq:
            return
        batch = pending.loaded
        if pending.ids:
            ids, seqs = np.concatenate(pending.ids), np.concatenate(pending.seqs)
            triggers = np.concatenate(pending.triggers)
            for topic, places, table in self.buffer.gather(ids, self.specs, take=True):
                batch[topic] = Events(table, seqs[places], None if triggers.all() else triggers[places])
        watermarks = dict(self.merge.watermarks)
        yield MicroBatch(
            pending.offset, pending.start, self.seq, batch, pending.dead, self.served, self.gaps, watermarks
        )


def current_id(topic_ids: Mapping[str, tuple[str, ...]], topic: str) -> str:
    return ids[-1] if (ids := topic_ids.get(topic)) else ""


def digest_of(value: bytes | None) -> int:
    """Tells one journal's record from another's at the same offset. A header is enough: it holds a clock."""
    return xxhash.xxh3_64_intdigest((value or b"")[:4096])


def _from_offsets(table: pa.Table | None, wanted_from: Ints) -> pa.Table | None:
    if table is None:
        return None
    partitions = table[PARTITION].to_numpy().clip(-1, len(wanted_from) - 1)
    wanted = table[OFFSET].to_numpy() >= wanted_from[partitions]
    wanted &= wanted_from[partitions] != NEVER
    return None if not wanted.any() else table if wanted.all() else table.filter(wanted)
