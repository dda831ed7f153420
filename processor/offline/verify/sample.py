"""A model's latest vectors, as its consumers see them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from confluent_kafka import Message

from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.errors import F3Error
from f3.processor.catalogue.layouts import Layouts
from f3.processor.codecs.vectors.binary_form import Floats
from f3.processor.consumer.backlog import Backlog, UnreadableVector
from f3.processor.kafka import clients
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import Topics, partition_count
from f3.processor.settings import Settings

MAX_SAMPLE_BYTES = 128 << 20


class Trigger(NamedTuple):
    """All that a vector says of its event. Without ids, several events may have the same."""

    time_us: int
    id: str | None
    key: str | None
    rows: int


@dataclass
class Sample:
    vectors: dict[Layout, dict[Trigger, list[Floats]]] = field(default_factory=dict)
    count: int = 0
    unreadable: list[str] = field(default_factory=list)


def read_sample(settings: Settings, model: str, limit: int) -> Sample:
    """The end of each partition: about `limit` vectors in all, or fewer if they are large. Raises F3Error."""
    topic = Topics(settings).vectors(model)
    spans = {}
    for partition in range(partition_count(clients.admin(settings), settings, topic)):
        with Follower(settings, topic, partition=partition) as follower:
            if offsets := range(follower.start_offset(), follower.end_offset()):
                spans[partition] = offsets
    sample, layouts = Sample(), Layouts(settings, model)
    for partition, offsets in spans.items():
        backlog = Backlog(layouts.get)
        backlog.add(
            _latest(settings, topic, partition, offsets, -(-limit // len(spans)), MAX_SAMPLE_BYTES // len(spans))
        )
        _take_all(backlog, sample)
    if not (sample.count or sample.unreadable):
        raise F3Error(f"topic {topic!r} has no vectors to verify; check the model's name and workers with f3 status")
    return sample


def _latest(settings: Settings, topic: str, partition: int, offsets: range, count: int, room: int) -> list[Message]:
    """Reads backwards in growing steps, since neither a record's size nor the gaps between offsets are known."""
    records: list[Message] = []
    step = 64
    while offsets and len(records) < count and (size := sum(map(len, records))) < room:
        affordable = (room - size) * len(records) // size if size else step
        step = max(min(step, affordable), 1)
        offsets, stretch = offsets[:-step], offsets[-step:]
        records[:0] = _between(settings, topic, partition, stretch)
        step = min(step * 16, 2 * (count - len(records)) + 64)
    return records[-count:]


def _between(settings: Settings, topic: str, partition: int, offsets: range) -> Iterator[Message]:
    with Follower(settings, topic, offsets.start, partition=partition) as follower:
        for record in follower.catch_up(offsets.stop):
            if (record.offset() or 0) >= offsets.stop:
                return
            yield record


def _take_all(backlog: Backlog, sample: Sample) -> None:
    while True:
        try:
            batch = backlog.next_batch(10_000)
        except UnreadableVector as error:
            sample.unreadable.append(error.skipped)
            continue
        if batch is None:
            return
        own = sample.vectors.setdefault(batch.layout, {})
        for event in batch.events():
            rows = batch.values[event.rows]
            own.setdefault(Trigger(event.time, event.id, event.key, len(rows)), []).append(rows)
            sample.count += 1
