"""Deletes the journal's oldest records, once what still matters in them has been saved in a new base."""

from collections.abc import Callable, Collection, Mapping, Sequence
from uuid import uuid4

import numpy as np
import pyarrow as pa
from confluent_kafka import KafkaException, TopicPartition

from f3.artifacts.graph.schema import TIME, SourceSpec
from f3.planner.batches import Events, Flags
from f3.planner.opcodes import NEVER
from f3.processor.journal.base import Base, read_base, write_base
from f3.processor.journal.columns import conformed
from f3.processor.journal.patches import Patches
from f3.processor.journal.pieces import Joiner
from f3.processor.journal.reading import JournalReader
from f3.processor.journal.records import (
    LOADED,
    OFFSET,
    PARTITION,
    Corrupt,
    Header,
    History,
    Ingested,
    Load,
    Patch,
    read_events,
    read_record,
)
from f3.processor.kafka import clients
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.retrying import ADMIN_TIMEOUT_SECONDS
from f3.processor.kafka.topics import Topics
from f3.processor.kafka.writing import write
from f3.processor.settings import Settings

# A few events that are still wanted, such as those of a source that has gone silent, do not pin all the rest.
MAX_SURVIVORS = 200_000
DROPPED_PER_SURVIVOR = 10

Stopping = Callable[[], bool]


def trim(
    settings: Settings,
    before_us: Mapping[str, int],
    below: int,
    loads: Sequence[Load] = (),
    stopping: Stopping = lambda: False,
    tables: Collection[str] = (),
) -> int:
    """Drops events before their topic's time, from records below an offset. Returns the journal's new start.

    The latest rows of the `tables` are kept, and so is every event of a topic that has no time here.
    """
    base = read_base(settings)
    tables = {*tables, *(topic for topic, spec in base.sequencer.specs.items() if spec.key)}
    cut, patches = _choose_cut(settings, base.sequencer.offset, before_us, below, tables, stopping)
    if cut == base.sequencer.offset:
        if cut:  # The last trim may have failed after writing its base.
            _delete_below(settings, cut)
        return cut

    def surviving(topic: str, parts: list[Events]) -> Events:
        return _survivors(base, topic, parts, before_us.get(topic, -NEVER), loads)

    parts = {topic: [events] for topic, events in base.survivors.items()}
    with JournalReader(settings, base.sequencer) as reader:
        for micro_batch in reader.micro_batches_until(cut):
            if stopping():
                return 0
            for topic, events in micro_batch.by_topic.items():
                parts.setdefault(topic, []).append(surviving(topic, [events]))
    survivors = {topic: surviving(topic, own) for topic, own in parts.items()}
    base.survivors = {topic: events for topic, events in survivors.items() if len(events.seq)}
    base.survivors = patches.applied_to(base.micro_batch()).by_topic

    # In this order, so that a crash between two lines leaves a base from which the journal is whole.
    producer, topics = clients.producer(settings, defaults={"compression.type": "zstd"}), Topics(settings)
    write_base(producer, settings, base, uuid4().hex)
    _delete_below(settings, cut)
    write(producer, settings, topics.base, [(key, None) for key in base.keys])
    return cut


def _delete_below(settings: Settings, cut: int) -> None:
    admin, journal = clients.admin(settings), Topics(settings).journal
    try:
        replies = admin.delete_records([TopicPartition(journal, 0, cut)], request_timeout=ADMIN_TIMEOUT_SECONDS)
        for reply in replies.values():
            reply.result()
    except KafkaException as error:
        raise clients.failure(settings, f"trim topic {journal!r}", error) from None


def _choose_cut(
    settings: Settings, cut: int, before_us: Mapping[str, int], below: int, tables: Collection[str], stopping: Stopping
) -> tuple[int, Patches]:
    """From the journal's present start. Also gives the patches that it has read, which may be cut off."""
    dropped = surviving = 0
    patch_records, joiner = [], Joiner()
    with Follower(settings, Topics(settings).journal, cut) as follower:
        for message in follower.catch_up(below):
            offset = message.offset() or 0
            if offset >= below or surviving > MAX_SURVIVORS or stopping():
                break
            for record in joiner.join(offset, message.value()):
                header, times = _times_in(record)
                topic = header.source.topic if isinstance(header, History) else getattr(header, "topic", "")
                patch_records += [record] if isinstance(header, Patch) else []
                old = int(np.count_nonzero(times < before_us.get(topic, -NEVER)))
                dropped, surviving = dropped + old, surviving + (0 if topic in tables else len(times) - old)
                # Never between a record's pieces, since the next trim and the readers of patches start afresh there.
                if old and surviving * DROPPED_PER_SURVIVOR <= dropped + 1000 and not joiner.unfinished:
                    cut = offset + 1
    return cut, Patches(patch_records)


def _times_in(value: bytes | None) -> tuple[Header | None, np.ndarray]:
    try:
        header, body = read_record(value)
        if isinstance(header, History):
            return header, read_events(body)[TIME].to_numpy()
        if isinstance(header, Ingested) and header.events_bytes:
            return header, read_events(body[: header.events_bytes])[TIME].to_numpy()
        return header, np.empty(0, np.int64)
    except Corrupt:
        return None, np.empty(0, np.int64)


def _survivors(base: Base, topic: str, parts: list[Events], before_us: int, loads: Sequence[Load]) -> Events:
    spec = base.sequencer.specs[topic]
    table = pa.concat_tables([conformed(events.table, spec) for events in parts])
    times = table[TIME].to_numpy()
    kept = times >= before_us
    if spec.key is not None:
        kept |= _latest_rows(table, spec, ~kept, [load for load in loads if load.topic == topic])
    elif not kept.all():
        base.trimmed_until_us[topic] = max(int(times[~kept].max()), base.trimmed_until_us.get(topic, -NEVER))
    return Events(table.filter(kept), np.concatenate([events.seq for events in parts])[kept])


def _latest_rows(table: pa.Table, spec: SourceSpec, among: Flags, loads: Sequence[Load]) -> Flags:
    """Each key's last row in time, even a tombstone: without that, an older row that comes late would count.

    Which origin counts can change, and differs inside and outside each load's times, so each of those has its own.
    """
    times, rows = table[TIME].to_numpy(), np.flatnonzero(among)
    rows = rows[np.argsort(times[rows], kind="stable")]
    edges = np.array(sorted(edge for load in loads for edge in (load.from_us, load.until_us)), np.int64)
    origins = np.where(table[PARTITION].to_numpy() == LOADED, table[OFFSET].to_numpy(), LOADED)[rows]
    groups = {"key": table[spec.key].take(rows), "origin": origins, "span": edges.searchsorted(times[rows], "right")}
    ranked = pa.table(groups | {"rank": np.arange(len(rows))})
    latest = np.zeros(len(table), bool)
    latest[rows[ranked.group_by(list(groups)).aggregate([("rank", "max")])["rank_max"].to_numpy()]] = True
    return latest
