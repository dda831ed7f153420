"""Files of events, a chunk at a time."""

import csv
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.codecs.events.parsing import names_holding
from f3.processor.offline.readers.chunks import CHUNK_ROWS, InputChunk, at_least_one, chunk_of, places_of
from f3.processor.offline.readers.conventions import Conventions, spelt_columns
from f3.processor.offline.readers.csv_files import csv_chunks
from f3.processor.offline.readers.jsonl_files import jsonl_chunks
from f3.processor.progress_callback import Advance, unwatched

Format = Literal["parquet", "csv", "jsonl"]
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


def format_of(path: Path) -> tuple[Format, str | None]:
    """The format and compression that a file's name gives."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    kind = FORMATS.get((path.with_suffix("") if compression else path).suffix.lower())
    if kind is None or (kind == "parquet" and compression):
        raise F3Error(
            f"cannot tell the format of {path}; end its name in .parquet, .csv or .jsonl, "
            f"the last two optionally followed by {', '.join(COMPRESSIONS)}"
        )
    return kind, compression


def data_files(paths: Iterable[Path]) -> list[Path]:
    """The files, with each folder's in the order of their names. Raises F3Error if one is missing."""
    files = []
    for path in paths:
        if not path.exists():
            raise F3Error(f"{path} does not exist; name a Parquet, CSV or JSON Lines file")
        found = [path]
        if path.is_dir():  # Spark and its like leave _SUCCESS and .crc files beside the data.
            inside = (file for file in sorted(path.rglob("*")) if file.is_file())
            found = [file for file in inside if all(part[0] not in "._" for part in file.relative_to(path).parts)]
            if not found:
                raise F3Error(f"the folder {path} is empty; name a Parquet, CSV or JSON Lines file")
        for file in found:
            format_of(file)
        files += found
    return files


def file_chunks(
    path: Path, paths: list[str], advance: Advance = unwatched, spec: SourceSpec | None = None, keep_all: bool = False
) -> Generator[InputChunk, None, None]:
    """Reads the columns that may hold the field paths, or all. Advances by the file's bytes.

    Given the source, it reads a CSV file's numbers and times as a spreadsheet wrote them.
    Raises F3Error, perhaps after some chunks, if the file is damaged or one of those is ambiguous.
    """
    kind, compression = format_of(path)
    wanted = names_holding(paths)
    with ExitStack() as stack:
        handles: list[pa.NativeFile] = []

        def opened() -> pa.NativeFile:
            handles.append(stack.enter_context(pa.OSFile(str(path))))
            return pa.input_stream(handles[-1], compression)

        try:
            if kind == "parquet":
                yield from _parquet_chunks(path, opened(), wanted, keep_all, advance)
                return
            done = 0
            if kind == "jsonl":
                chunks = jsonl_chunks(path, opened(), None if keep_all else paths, spec)
            else:
                chunks = csv_chunks(path, opened, wanted, keep_all)
                if spec is not None:
                    ahead = stack.enter_context(closing(file_chunks(path, paths)))
                    chunks = map(Conventions(path, spelt_columns(spec), spec.time_unit, ahead).applied, chunks)
            for chunk in chunks:
                advance((position := handles[-1].tell()) - done)
                done = position
                yield chunk
        except (OSError, pa.ArrowException, UnicodeError, csv.Error) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            if "straddl" in cause:
                cause = "a row is too long, or a quote is never closed"
            raise F3Error(f"cannot read {path}: {cause:.200}; check that it is a whole {kind} file") from None


def _parquet_chunks(
    path: Path, handle: pa.NativeFile, wanted: list[str], keep_all: bool, advance: Advance
) -> Iterator[InputChunk]:
    file = pq.ParquetFile(handle, coerce_int96_timestamp_unit="us", pre_buffer=False, buffer_size=1 << 20)
    schema, done = file.schema_arrow, 0
    names = schema.names
    places = places_of(wanted, names, path, keep_all)
    read = list({names[place] for place in places.values()})
    rows = max(file.metadata.num_rows, 1)
    row_bytes = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)) / rows
    batch_rows = max(16, min(CHUNK_ROWS, int((16 << 20) / max(row_bytes, 1))))
    for batch in at_least_one(file.iter_batches(batch_rows, columns=read), schema):
        yield chunk_of(batch, done + 1, names, places)
        done += len(batch)
        advance(handle.size() * len(batch) // rows)
