"""Decodes Kafka messages into events, and gives a reason for each that is a dead letter."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, Message
from numpy.typing import NDArray

from f3.artifacts.graph.schema import DELETED, RECORD_TIME, SourceSpec
from f3.processor.codecs.events.changes import without_envelopes
from f3.processor.codecs.events.columns import Values, python_values, typed_column
from f3.processor.codecs.events.limits import MAX_AHEAD_US
from f3.processor.codecs.events.parsing import Parser, Rejects, deletion_marks, paths_read, reads_wrapper
from f3.processor.codecs.events.paths import Objects
from f3.processor.codecs.events.rows import RawEvents, RowReader
from f3.processor.codecs.events.values import EPOCH, LATEST_US, MICROSECOND
from f3.processor.codecs.keys import key_in
from f3.processor.codecs.registry import Registry, RegistryUnavailable

if TYPE_CHECKING:
    from f3.processor.codecs.avro.scanner import AvroScanner
    from f3.processor.codecs.json.scanner import Scanner

# Putting scanned and parsed rows back in order costs about as much as parsing this many, and this share of the rest.
MERGE_ROWS, MERGE_SHARE = 100, 0.2


@dataclass(frozen=True, slots=True)
class Decoded:
    table: pa.Table
    kept: NDArray[np.int64]  # Which messages became its rows, ascending.
    dead: list[tuple[int, str]]  # The others, ascending. A reason starts with its kind and a colon.
    ill_typed: dict[str, int]  # How many values were nulled, by path.


class Decoder:
    """Decodes one source. What becomes of a message never depends on the others in its batch."""

    def __init__(self, spec: SourceSpec, registry: Registry | None = None) -> None:
        self._spec = spec
        self._registry = registry if spec.encoding == "registry" else None
        self._parser = Parser(
            paths_read(spec), self._registry.read if self._registry else None, not reads_wrapper(spec)
        )
        self._rows = RowReader(spec)

    def decode(self, messages: Sequence[Message], now_us: int) -> Decoded:
        """Raises only RegistryUnavailable, after which the same messages can be decoded again."""
        if self._spec.encoding == "registry" and self._registry is None:
            raise RegistryUnavailable(
                f"topic {self._spec.topic!r} needs a Schema Registry; set F3_SCHEMA_REGISTRY__URL"
            )
        if self._scanner is None:
            return self.decode_by_rules(messages, now_us)
        times_us = None
        if self._spec.time == RECORD_TIME:
            times_us = _record_times_us(messages, min(now_us + MAX_AHEAD_US, LATEST_US))
        table, taken = self._scanner.scan(list(map(Message.value, messages)), now_us, times_us)
        if table is not None and len(taken) == len(messages):
            return Decoded(table, taken, [], {})
        if len(taken) < MERGE_ROWS + MERGE_SHARE * len(messages):
            return self.decode_by_rules(messages, now_us)
        others = np.delete(np.arange(len(messages)), taken)
        rest = self.decode_by_rules([messages[at] for at in others.tolist()], now_us)
        if len(rest.kept):
            taken = np.concatenate([taken, others[rest.kept]])
            order = np.argsort(taken, kind="stable")
            table, taken = pa.concat_tables([table, rest.table]).take(order), taken[order]
        return Decoded(table, taken, [(int(others[at]), reason) for at, reason in rest.dead], rest.ill_typed)

    def decode_by_rules(self, messages: Sequence[Message], now_us: int) -> Decoded:
        """The same result without the scanner: slower, but it takes any message."""
        payloads = [message.value() for message in messages]
        raw = without_envelopes(RawEvents(len(messages), *self._parser.parse(payloads)), self._spec)
        columns, rejects = dict(raw.columns), raw.rejects
        tombstones = [] if all(payloads) else [at for at, payload in enumerate(payloads) if payload is None]
        if self._spec.key is None:
            rejects |= dict.fromkeys(tombstones, "tombstone: a stream has no rows to delete")
        else:
            self._fill_keys(self._spec.key, messages, columns)
            self._fill_record_times(tombstones, messages, columns, rejects)
        rows = self._rows.read(RawEvents(len(messages), columns, rejects), now_us)
        ill_typed = {path: len(misfits) for path, misfits in rows.misfits.items()}
        return Decoded(rows.table, rows.kept, sorted(rows.rejects.items()), ill_typed)

    @cached_property
    def _scanner(self) -> "Scanner | AvroScanner | None":
        from f3.processor.codecs.events.slots import if_scannable  # It loads numba, as each scanner loads its kernel.

        if self._registry:
            from f3.processor.codecs.avro.scanner import AvroScanner

            return if_scannable(AvroScanner, self._spec, self._registry.avro_readers)
        from f3.processor.codecs.json.scanner import Scanner

        return if_scannable(Scanner, self._spec)

    def _fill_keys(self, path: str, messages: Sequence[Message], columns: dict[str, Values]) -> None:
        columns[path] = [
            key_in(message.key(), path, self._registry) if key is None else key
            for key, message in zip(_found(columns, path, len(messages)), messages, strict=True)
        ]

    def _fill_record_times(
        self, tombstones: list[int], messages: Sequence[Message], columns: dict[str, Values], rejects: Rejects
    ) -> None:
        """Gives the record's timestamp to each deletion with no time and, if the table declares none, to each row."""
        spec, count = self._spec, len(messages)
        if tombstones:
            columns[DELETED] = flags = _found(columns, DELETED, count)
            for position in tombstones:
                flags[position] = True
        deleted, marked = (_true_positions(columns, mark) for mark in deletion_marks(spec))
        if not deleted and not marked and spec.time != RECORD_TIME:
            return
        columns[spec.time] = times = _found(columns, spec.time, count)
        for position in marked:  # Where the database keeps only a deleted row's key, Debezium writes 0 for the rest.
            if typed_column([times[position]], "time", spec.time_unit)[0][0].value == 0:
                times[position] = None
        untimed = [at for at in (range(count) if spec.time == RECORD_TIME else deleted + marked) if times[at] is None]
        for position, time_us in zip(untimed, _record_times_us([messages[at] for at in untimed]).tolist(), strict=True):
            if time_us < 0:
                rejects.setdefault(position, "no usable time: the record has no timestamp")
            else:
                times[position] = EPOCH + time_us * MICROSECOND


def _found(columns: dict[str, Values], path: str, count: int) -> list[object]:
    found = Objects(columns.get).find(path)
    return [None] * count if found is None else python_values(found)


def _true_positions(columns: dict[str, Values], path: str) -> list[int]:
    found = Objects(columns.get).find(path)
    return [] if found is None else np.flatnonzero(typed_column(found, "bool", "ms")[0].fill_null(False)).tolist()


def _record_times_us(messages: Sequence[Message], latest_us: int = LATEST_US) -> NDArray[np.int64]:
    """Negative where a record has no timestamp, or one after `latest_us`."""
    stamps = (-1 if kind == TIMESTAMP_NOT_AVAILABLE else stamp for kind, stamp in map(Message.timestamp, messages))
    stamps_ms = np.fromiter(stamps, np.int64, len(messages))
    return np.where((stamps_ms >= 0) & (stamps_ms <= latest_us // 1000), stamps_ms * 1000, -1)
