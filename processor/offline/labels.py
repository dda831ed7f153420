"""Labelled rows, which ask for features as the triggering events that they stand for would."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from f3.artifacts.errors import F3Error, choose_from
from f3.artifacts.graph.schema import TIME, SourceSpec, list_of
from f3.processor.codecs.events.columns import TIMESTAMP, Values, arrow_schema, plain_array, python_values
from f3.processor.codecs.events.parsing import paths_read
from f3.processor.codecs.events.rows import RawEvents, RowReader
from f3.processor.codecs.events.values import LATEST_US
from f3.processor.offline.history import SortedEvents
from f3.processor.offline.job import Job, trigger_fields
from f3.processor.offline.readers.chunks import InputChunk
from f3.processor.offline.readers.conventions import Conventions, local_kind, spelt_columns
from f3.processor.offline.readers.files import data_files, file_chunks, format_of
from f3.processor.offline.readers.findings import Findings
from f3.processor.progress_callback import Advance
from f3.processor.task.replay import ROW

# A CSV column that no feature reads becomes numbers or flags only if that loses nothing: 007 stays text.
SPELLINGS = {
    r"^(0|-?[1-9]\d{0,17})$": pa.int64(),
    r"^-?(0|[1-9]\d{0,14})(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)?$": pa.float64(),
    r"^(?i:true|false)$": pa.bool_(),
}


class Labels:
    """Holds a file's rows in memory. `renames` gives the column for a field that goes by another name there."""

    def __init__(self, job: Job, path: Path, renames: Mapping[str, str], advance: Advance) -> None:
        files = data_files([path])
        names = _names_sought(job, renames)
        whole = _joined([chunk for file in files for chunk in file_chunks(file, names, advance, keep_all=True)])
        columns = whole.raw.columns
        self._job, self._renames = job, dict(renames)
        self._whole_lists = _holds_lists(job, columns)
        sought = self._sought(columns)
        spec = job.trigger.model_copy(
            update={
                "time": self._renames.pop(job.trigger.time, job.trigger.time),
                "id": None,
                "fields": {name: job.trigger.fields[field] for field, name in sought.items()},
            }
        )
        if clash := next((name for name in columns if name in job.layout.names and name not in spec.fields), None):
            raise F3Error(f"{path} has a column {clash!r}, which is also a feature; rename or drop it")
        if self._renames:
            unused = next(iter(self._renames))
            raise F3Error(f"the features read no field {unused!r}; {choose_from(unused, [job.trigger.time, *sought])}")
        is_text = all(format_of(file)[0] == "csv" for file in files)
        if is_text:
            whole = _made_plain(path, whole, spec)
            columns = whole.raw.columns
        rows, findings = RowReader(spec, quote_values=True).read(whole.raw, LATEST_US), Findings(str(path))
        findings.note_rows(whole, rows, spec)
        findings.check(spec, " (--column FIELD=COLUMN names another)")
        self.warnings = findings.warnings()
        self.history = SortedEvents(job.trigger)
        self.history.add_decoded(self._as_events(rows.table, sought))
        kept = {name: _kept_column(values, rows.kept, is_text) for name, values in columns.items()}
        kept |= _decoded_in_place(spec, rows.table, columns)
        self._table = pa.table({job.column_name(name): values for name, values in kept.items()})

    def columns_for(self, events: pa.Table) -> pa.Table:
        """The labelled row that each of these events stands for."""
        return self._table.take(events[ROW])

    def _sought(self, columns: Mapping[str, Values]) -> dict[str, str]:
        """By field that the features read, its path in a labelled row."""
        job, sought = self._job, {}
        needed = trigger_fields(job.feature_set, job.model)
        if self._whole_lists:
            needed |= {path for path in job.model.source.fields if list_of(path) == job.model.each}
        for field in sorted(needed):
            name = field
            if self._is_item(field):  # Each row is one item, such as the ad that was shown.
                dotted = field.replace("[]", "")
                has_dotted = dotted in columns or job.model.each in columns
                name = dotted if has_dotted else field.partition("[].")[2] or dotted
                name = self._renames.pop(dotted, name)
            sought[field] = self._renames.pop(field, self._renames.pop(name, name))
        return sought

    def _is_item(self, field: str) -> bool:
        return not self._whole_lists and self._job.model.each is not None and list_of(field) == self._job.model.each

    def _as_events(self, table: pa.Table, sought: Mapping[str, str]) -> pa.Table:
        schema, count, columns = arrow_schema(self._job.trigger), len(table), []
        for field in schema:
            name = TIME if field.name == TIME else sought.get(field.name)
            column = None if name is None else table[name].combine_chunks()
            if self._is_item(field.name):
                items = pa.nulls(count, field.type.value_type) if column is None else column
                column = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32), items)
            elif column is None and list_of(field.name):
                # The columns of one list have the same lengths.
                siblings = [table[sought[path]] for path in sought if list_of(path) == list_of(field.name)]
                offsets = siblings[0].combine_chunks().offsets.to_numpy() if siblings else np.zeros(count + 1, np.int32)
                column = pa.ListArray.from_arrays(offsets, pa.nulls(offsets[-1], field.type.value_type))
            columns.append(pa.nulls(count, field.type) if column is None else column)
        return pa.Table.from_arrays(columns, schema=schema)


def _names_sought(job: Job, renames: Mapping[str, str]) -> list[str]:
    """Every name under which the labels may have the time or a field."""
    fields = [job.trigger.time, *sorted(trigger_fields(job.feature_set, job.model))]
    names = [name for field in fields for name in (field, field.replace("[]", ""), field.rpartition("[].")[2])]
    return [*names, *renames.values()]


def _made_plain(path: Path, whole: InputChunk, spec: SourceSpec) -> InputChunk:
    """A column that no feature reads is left as text where it is in doubt: in a plain file, 1,2 may be a list."""
    kinds = spelt_columns(spec)
    declared = Conventions(path, kinds, spec.time_unit, [whole])
    plain = declared.applied(whole)
    if not declared.expects_commas(whole):
        return plain
    for name, cells in whole.raw.columns.items():
        if name not in paths_read(spec) and local_kind(cells) == "float":
            with suppress(F3Error):
                conventions = Conventions(path, {**kinds, name: "float"}, spec.time_unit, [whole])
                numbers = conventions.applied(whole).raw.columns[name]
                plain = replace(plain, raw=replace(plain.raw, columns={**plain.raw.columns, name: numbers}))
    return plain


def _holds_lists(job: Job, columns: Mapping[str, Values]) -> bool:
    """Whether a row has the whole list that the model goes through, and not one item of it."""
    each = job.model.each
    if each is not None and each in columns:
        first = next((value for value in python_values(columns[each][:100]) if value is not None), None)
        if isinstance(first, list) or (isinstance(first, str) and first.startswith("[")):
            return True
    if any(node.op.startswith("list_") and list_of(node.params.path) == each for node in job.nodes):
        raise F3Error(f"a feature reads the whole list {each!r}; give the labels a column that holds it")
    return False


def _joined(chunks: list[InputChunk]) -> InputChunk:
    columns: dict[str, Values] = {}
    for name in dict.fromkeys(name for chunk in chunks for name in chunk.raw.columns):
        parts = [chunk.raw.columns.get(name, [None] * chunk.raw.count) for chunk in chunks if chunk.raw.count]
        parts = [part if isinstance(part, list) else plain_array(part) for part in parts]
        if parts and all(not isinstance(part, list) and part.type == parts[0].type for part in parts):  # type: ignore[union-attr]
            columns[name] = pa.concat_arrays(parts)
        else:
            columns[name] = [value for part in parts for value in python_values(part)]
    rejects: dict[int, str] = {}
    count = 0
    for chunk in chunks:
        rejects |= {count + position: reason for position, reason in chunk.raw.rejects.items()}
        count += chunk.raw.count
    numbers = np.concatenate([chunk.numbers for chunk in chunks])
    skipped = [row for chunk in chunks for row in chunk.skipped]
    return InputChunk(
        RawEvents(count, columns, rejects), numbers, list(columns), skipped, delimiter=chunks[0].delimiter
    )


def _kept_column(values: Values, rows: NDArray[np.int64], is_text: bool) -> pa.Array:
    """A skipped row, such as one of units or totals, has no say in the column's type."""
    if isinstance(values, list):
        values = [values[row] for row in rows]
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            array = pa.array(values)
            if "struct<>" not in str(array.type):  # Parquet cannot hold an object with no members.
                return array
        spelt = (value if value is None or isinstance(value, str) else _json(value) for value in values)
        return pa.array([text and text.encode(errors="replace") for text in spelt], pa.string())
    values = values.take(rows)
    has_text = is_text and values.type == pa.string() and values.null_count < len(values)
    for spelling, kind in SPELLINGS.items() if has_text else ():
        if not pc.match_substring_regex(values, spelling).false_count:
            return values.cast(kind)
    return values


def _json(value: object) -> str:
    return json.dumps(value, default=str)


def _decoded_in_place(spec: SourceSpec, table: pa.Table, columns: Mapping[str, Values]) -> dict[str, pa.Array]:
    """The time and the keys go out as the features saw them."""
    decoded = {spec.time: table[TIME].cast(TIMESTAMP)} | {path: table[path] for path in spec.fields}
    return {name: column for name, column in decoded.items() if name in columns}
