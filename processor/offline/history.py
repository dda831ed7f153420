"""One source's events from files or dataframes: decoded, checked, and in time order."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from f3.artifacts.graph.schema import TIME, SourceSpec
from f3.processor.codecs.events.changes import without_envelopes
from f3.processor.codecs.events.parsing import paths_read
from f3.processor.codecs.events.rows import RowReader
from f3.processor.offline.readers.chunks import CHUNK_ROWS, InputChunk
from f3.processor.offline.readers.files import data_files, file_chunks
from f3.processor.offline.readers.findings import Findings
from f3.processor.offline.sorting import Sorter
from f3.processor.progress_callback import Advance, unwatched
from f3.processor.task.replay import ROW


class SortedEvents:
    """Takes all of its input before it gives any, so that a bad file is refused before work is spent on it.

    With a folder, memory is bounded and the rest waits there in a temporary file: use `with`.
    """

    def __init__(self, spec: SourceSpec, folder: Path | None = None) -> None:
        self.spec = spec
        self.warnings: list[str] = []  # On rows that were skipped and values that became null.
        self._sorter = Sorter(TIME, ROW, folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sorter.__exit__()

    @property
    def rows(self) -> int:
        return self._sorter.rows

    @property
    def came_in_order(self) -> bool:
        return self._sorter.came_in_order

    def add_files(self, paths: Iterable[Path], advance: Advance = unwatched) -> None:
        """Raises F3Error if a file is damaged, or a column is wholly unreadable or in none of the files."""
        spec, files = self.spec, data_files(paths)
        may_lack = {*spec.fields, *filter(None, [spec.id])} - {spec.key} if len(files) > 1 else set()
        parts = []
        for file in files:
            parts.append(findings := self._add(str(file.path), file_chunks(file, paths_read(spec), advance, spec)))
            if findings.rows:
                findings.check(spec, may_lack=may_lack)
                self.warnings += findings.warnings()
        parts = [findings for findings in parts if findings.rows] or parts  # An empty part may have no columns.
        for path in dict.fromkeys(path for findings in parts for path in findings.missing(spec)):
            lacking = [findings for findings in parts if path in findings.missing(spec)]
            if len(lacking) == len(parts):
                lacking[0].check(spec, may_lack=may_lack - {path})
            self.warnings.append(
                f"{len(lacking):,} of {len(parts):,} files, such as {lacking[0].name}, have no column {path!r}; "
                "it is null in their rows"
            )

    def add_chunks(self, name: str, chunks: Iterable[InputChunk]) -> None:
        findings = self._add(name, chunks)
        findings.check(self.spec)
        self.warnings += findings.warnings()

    def _add(self, name: str, chunks: Iterable[InputChunk]) -> Findings:
        reader, findings, now_us = RowReader(self.spec, quote_values=True), Findings(name), time.time_ns() // 1000
        for chunk in chunks:
            rows = reader.read(without_envelopes(chunk.raw, self.spec), now_us)
            findings.note_rows(chunk, rows, self.spec)
            self.add_decoded(rows.table)
        return findings

    def add_decoded(self, table: pa.Table) -> None:
        self._sorter.add(table.append_column(ROW, pa.array(np.arange(self.rows, self.rows + len(table)))))

    def in_time_order(self) -> Iterator[pa.Table]:
        """Decoded events with their ROW, ties in input order, duplicates included."""
        for table in self._sorter.sorted():
            for start in range(0, len(table), CHUNK_ROWS):
                yield table.slice(start, CHUNK_ROWS).combine_chunks()
