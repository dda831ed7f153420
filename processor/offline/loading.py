"""Writes history from files into the journal. It counts only once its last record is there."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from f3.artifacts.errors import F3Error, choose_from
from f3.artifacts.graph.schema import TIME, SourceSpec
from f3.processor.catalogue.follower import read_catalogue
from f3.processor.codecs.events.values import EPOCH, MICROSECOND, UNIT_NS, as_time_us
from f3.processor.journal import records
from f3.processor.journal.columns import with_origin
from f3.processor.kafka import clients
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import Topics
from f3.processor.kafka.writing import write
from f3.processor.offline.history import SortedEvents
from f3.processor.offline.readers.files import data_files
from f3.processor.progress_callback import Advance
from f3.processor.settings import Settings
from f3.processor.task.replay import ROW

RECORD_BYTES = 4 << 20


class Loaded(NamedTuple):
    events: int
    later: int  # Those at or after `until`, which were left out.
    first: str
    until: str


def load_history(
    settings: Settings,
    topic: str,
    files: Sequence[Path],
    until: str,
    stage: Callable[[str, int], Advance],
    warn: Callable[[str], None],
) -> Loaded:
    """The files' events replace all others from their first up to `until`. Raises F3Error, and then none count."""
    sources = read_catalogue(settings).resolve()[0].sources
    if topic not in sources:
        raise F3Error(f"no published feature reads topic {topic!r}; publish one first ({choose_from(topic, sources)})")
    spec, until_us = sources[topic], _parse_until(until, sources[topic])
    journal = Topics(settings).journal
    Topics(settings).ensure()
    with TemporaryDirectory() as folder, SortedEvents(spec, Path(folder)) as history:
        history.add_files(files, stage("Reading", sum(path.stat().st_size for path in data_files(files))))
        for warning in history.warnings:
            warn(warning)
        with Follower(settings, journal) as follower:
            first_offset = follower.end_offset()
        producer = clients.producer(settings, defaults={"compression.type": "lz4"})
        load_id, advance = secrets.randbits(60), stage("Loading", history.rows)
        count, from_us = 0, until_us
        for table in history.in_time_order():
            advance(len(table))
            table = table.slice(0, np.searchsorted(table[TIME].to_numpy(), until_us)).drop_columns(ROW)
            if len(table):
                count, from_us = count + len(table), min(from_us, table[TIME][0].as_py())
                table = with_origin(table, np.full(len(table), records.LOADED), np.full(len(table), load_id))
                write(producer, settings, journal, ((None, record) for record in _records(spec, table)))
        if not count:
            raise F3Error(f"the files have no event before {_spelt(until_us)}; give a later --until")
        load = records.Load(
            id=load_id,
            topic=topic,
            from_us=from_us,
            until_us=until_us,
            fields=tuple(spec.fields),
            first_offset=first_offset,
        )
        write(producer, settings, journal, [(None, records.write_record(load))])
        return Loaded(count, history.rows - count, _spelt(from_us), _spelt(until_us))


def _records(spec: SourceSpec, table: pa.Table) -> Iterator[bytes]:
    if table.nbytes > RECORD_BYTES and len(table) > 1:
        yield from _records(spec, table.slice(0, len(table) // 2))
        yield from _records(spec, table.slice(len(table) // 2))
    else:
        yield records.write_record(records.History(source=spec), records.write_table(table))


def _parse_until(text: str, spec: SourceSpec) -> int:
    try:
        until_us = as_time_us(text, UNIT_NS[spec.time_unit])
    except ValueError:
        until_us = None
    if until_us is None:
        raise F3Error(f"--until {text!r} is not a time; write it like 2026-01-31T00:00:00Z")
    if until_us > time.time_ns() // 1000:
        raise F3Error(f"--until {text} is in the future, so live events would be ignored; give a time that has passed")
    return until_us


def _spelt(time_us: int) -> str:
    return (EPOCH + time_us * MICROSECOND).isoformat()
