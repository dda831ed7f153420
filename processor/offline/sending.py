"""Replays files into a topic as JSON messages, in file order."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from confluent_kafka import KafkaError, KafkaException, Message

from f3.artifacts.errors import F3Error, choose_from
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.catalogue.follower import read_registration
from f3.processor.codecs.events.columns import typed_column
from f3.processor.codecs.events.parsing import paths_read
from f3.processor.codecs.events.paths import Objects
from f3.processor.codecs.events.rows import RowReader, Rows
from f3.processor.kafka import clients
from f3.processor.kafka.topics import create_topic
from f3.processor.offline.readers.chunks import InputChunk, places_of
from f3.processor.offline.readers.conventions import local_kind
from f3.processor.offline.readers.files import file_chunks, format_of
from f3.processor.offline.readers.findings import EXPECTED, Findings, Tally, letters
from f3.processor.offline.writers.json_rows import json_rows
from f3.processor.progress_callback import Advance
from f3.processor.settings import Settings

PRODUCER_DEFAULTS = {"compression.type": "lz4", "linger.ms": 20}
BURST = 2_000  # Messages between looks at what has failed.


class Sender:
    """Creates the topic, if it is missing, once there is something to send. Its methods raise F3Error."""

    def __init__(self, settings: Settings, topic: str, partitions: int, rate: float | None) -> None:
        self._settings, self._topic, self._partitions, self._rate = settings, topic, partitions, rate
        self._failures: list[KafkaError] = []
        reports = {"delivery.report.only.error": True, "on_delivery": self._failed}
        self._producer = clients.producer(settings, reports, defaults=PRODUCER_DEFAULTS)
        self._started: float | None = None
        self.sent = 0

    def send_file(self, path: Path, key: str | None, advance: Advance) -> list[str]:
        """Returns warnings, once the broker has every message."""
        findings, keyless, broken = Findings(str(path)), Tally(), Tally()
        # Lines of JSON go as they are, so only their keys need to be read.
        is_json = format_of(path)[0] == "jsonl"
        spec = None if is_json else self._spec
        paths = paths_read(spec) if spec else list(filter(None, [key])) if is_json else []
        lacking: list[str] = []
        for chunk in file_chunks(path, paths, advance, spec, keep_all=not is_json):
            is_first, rejects = not findings.rows, chunk.raw.rejects
            if spec:
                rows = RowReader(spec).read(chunk.raw, time.time_ns() // 1000)
                rejects = rows.rejects
                lacking = _check_start(path, chunk, rows, spec) if is_first else lacking
                findings.note_rows(chunk, replace(rows, rejects={}), spec)
            else:
                findings.note_chunk(chunk, {})
            for position, reason in rejects.items():
                broken.add(int(chunk.numbers[position]), reason)
            if is_first and not spec:  # Later, part of the file has been sent, and stopping would be the greater harm.
                findings.check_parsed(broken if broken.count else None)
                _require_plain(path, chunk, self._topic)
            if chunk.raw.count:
                keys = [None] * chunk.raw.count if key is None else _keys(path, chunk, key, keyless, is_first)
                self._send(path, chunk, keys)
        self._drain()
        outcomes = (("will be dead letters", broken), ("went without a key", keyless))
        return [
            *(f"{path}: it has no column {field!r}, which will be null" for field in lacking),
            *findings.warnings(),
            *(
                f"{path}: {tally.count:,} of {findings.rows:,} rows {outcome} ({tally})"
                for outcome, tally in outcomes
                if tally.count
            ),
        ]

    @cached_property
    def _spec(self) -> SourceSpec | None:
        try:
            spec = read_registration(self._settings, self._topic)
        except clients.Unreachable:
            raise
        except F3Error:  # Whoever may write to a source need not have the right to read f3's topics.
            return None
        if spec and spec.encoding != "json":
            raise F3Error(f"{self._topic!r} is read through a Schema Registry, and f3 send writes plain JSON")
        return spec

    def _send(self, path: Path, chunk: InputChunk, keys: Sequence[str | None]) -> None:
        if self._started is None:
            create_topic(self._settings, self._topic, self._partitions)
            self._started = time.monotonic()
        produce, topic = self._producer.produce, self._topic
        for start, stop in self._bursts(chunk.raw.count, self._started):
            columns = {name: values[start:stop] for name, values in chunk.raw.columns.items()}
            payloads = json_rows(columns, stop - start) if chunk.lines is None else chunk.lines[start:stop]
            for position, payload in enumerate(payloads, start):
                try:
                    try:
                        produce(topic, payload, keys[position])
                    except BufferError:
                        self._drain()
                        produce(topic, payload, keys[position])
                except KafkaException as error:
                    action = f"send row {chunk.numbers[position]} of {path}"
                    raise clients.failure(self._settings, action, error) from None
            self.sent += stop - start
            self._producer.poll(0)
            self._raise_failure()

    def _bursts(self, count: int, started: float) -> Iterator[tuple[int, int]]:
        size = BURST if self._rate is None else max(1, min(BURST, int(self._rate / 100)))
        for start in range(0, count, size):
            if self._rate is not None:
                time.sleep(max(0, started + self.sent / self._rate - time.monotonic()))
            yield start, min(start + size, count)

    def _drain(self) -> None:
        while self._producer.flush(self._settings.connect_timeout_seconds):
            clients.check_connection(self._settings)
        self._raise_failure()

    def _failed(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self._failures.append(error)

    def _raise_failure(self) -> None:
        if self._failures:
            action = f"write all rows to topic {self._topic!r} (some have arrived)"
            raise clients.failure(self._settings, action, self._failures[0])


def _check_start(path: Path, chunk: InputChunk, rows: Rows, spec: SourceSpec) -> list[str]:
    """Raises F3Error as backfill would, but returns the fields that the file lacks: any team can declare one."""
    misspelt = set(map(letters, chunk.names))
    lacking = {field for field in rows.absent - {spec.time, spec.key} if letters(field) not in misspelt}
    fields = {field: kind for field, kind in spec.fields.items() if field not in lacking}
    present = spec.model_copy(update={"fields": fields, "id": None if spec.id in lacking else spec.id})
    findings = Findings(str(path))
    findings.note_rows(chunk, rows, present)
    findings.check(present)
    return sorted(lacking)


def _require_plain(path: Path, chunk: InputChunk, topic: str) -> None:
    """Only a declaration tells whether 1,5 is a number, which must be made plain, or a text, which must not."""
    for name, cells in chunk.raw.columns.items() if chunk.delimiter else ():
        if kind := local_kind(cells):
            raise F3Error(
                f"{name!r} in {path} seems to be in a local spelling, and nothing declares its type; "
                f"first publish a feature on {topic!r}, or write {EXPECTED[kind]}"
            )


def _keys(path: Path, chunk: InputChunk, key: str, keyless: Tally, must_exist: bool) -> list[str | None]:
    columns = list(chunk.raw.columns)
    place = places_of([key], columns, path).get(key)
    values = Objects(chunk.raw.columns.get).find(key if place is None else columns[place])
    if values is None and must_exist:
        raise F3Error(f"{path} has no column {key!r} for --key; {choose_from(key, filter(None, chunk.names))}")
    keys: list[str | None] = typed_column(values if values is not None else [None] * chunk.raw.count, "str", "ms")[
        0
    ].to_pylist()
    for position in [position for position, found in enumerate(keys) if found is None]:
        keyless.add(int(chunk.numbers[position]), f"{key!r} is missing, or neither text nor a whole number")
    return keys
