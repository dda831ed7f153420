"""Files of events, a chunk at a time."""

import csv
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pyarrow as pa

from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.codecs.events.parsing import names_holding
from f3.processor.codecs.events.paths import first_not_null
from f3.processor.offline.readers.chunks import InputChunk, places_of
from f3.processor.offline.readers.conventions import Conventions, spelt_columns
from f3.processor.offline.readers.csv_files import csv_chunks
from f3.processor.offline.readers.folders import DataFile, files_in
from f3.processor.offline.readers.jsonl_files import jsonl_chunks
from f3.processor.offline.readers.parquet_files import MAGIC, parquet_chunks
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


def input_format(path: Path) -> tuple[Format, str | None]:
    """By its name or, as Trino, Hive and Firehose write files with no extension, by how it starts."""
    with suppress(F3Error):
        return format_of(path)
    start, compression = _start(path) or b"", COMPRESSIONS.get(path.suffix.lower())
    if start.startswith(MAGIC) and not compression:
        return "parquet", None
    if start.startswith(b'{"') and "." not in (path.stem if compression else path.name):
        return "jsonl", compression
    return format_of(path)


def _start(path: Path) -> bytes | None:
    with suppress(OSError, pa.ArrowException), pa.OSFile(str(path)) as file:
        return bytes(pa.input_stream(file, COMPRESSIONS.get(path.suffix.lower())).read(len(MAGIC)))
    return None


def data_files(paths: Iterable[Path]) -> list[DataFile]:
    """The files, with each folder's in the order of their names. Raises F3Error if one is missing."""
    files = []
    for path in paths:
        if not path.exists():
            raise F3Error(f"{path} does not exist; name a Parquet, CSV or JSON Lines file")
        found = [DataFile(path)]
        if path.is_dir():
            found = [file for file in files_in(path) if not _is_empty_part(file.path)]
            if not found:
                raise F3Error(f"the folder {path} is empty; name a Parquet, CSV or JSON Lines file")
        for file in found:
            input_format(file.path)
        files += found
    return files


def _is_empty_part(path: Path) -> bool:
    """A task with no rows leaves a text file of no bytes. A Parquet file of no bytes was cut short."""
    return FORMATS.get(path.suffix.lower()) != "parquet" and _start(path) == b""


def file_chunks(
    file: DataFile,
    paths: list[str],
    advance: Advance = unwatched,
    spec: SourceSpec | None = None,
    keep_all: bool = False,
) -> Generator[InputChunk, None, None]:
    """The file's chunks, with the fields that its path gives. See `_stored_chunks`."""
    with closing(_stored_chunks(file.path, paths, advance, spec, keep_all)) as chunks:
        for chunk in chunks:
            yield _with_partition(chunk, file, names_holding(paths), keep_all) if file.partition else chunk


def _with_partition(chunk: InputChunk, file: DataFile, wanted: list[str], keep_all: bool) -> InputChunk:
    names, columns = list(file.partition), dict(chunk.raw.columns)
    for name, place in places_of(wanted, names, file.path, keep_all).items():
        values = pa.repeat(file.partition[names[place]], chunk.raw.count)
        if name not in columns:
            columns[name] = values
        elif chunk.lines is not None:  # JSON has no columns: a line may lack what another has.
            columns[name] = first_not_null(columns[name], values)
    return replace(chunk, raw=replace(chunk.raw, columns=columns), names=list(dict.fromkeys([*chunk.names, *names])))


def _stored_chunks(
    path: Path, paths: list[str], advance: Advance = unwatched, spec: SourceSpec | None = None, keep_all: bool = False
) -> Generator[InputChunk, None, None]:
    """Reads the columns that may hold the field paths, or all. Advances by the file's bytes.

    Given the source, it reads a CSV file's numbers and times as a spreadsheet wrote them.
    Raises F3Error, perhaps after some chunks, if the file is damaged or one of those is ambiguous.
    """
    kind, compression = input_format(path)
    wanted = names_holding(paths)
    with ExitStack() as stack:
        handles: list[pa.NativeFile] = []

        def opened() -> pa.NativeFile:
            handles.append(stack.enter_context(pa.OSFile(str(path))))
            return pa.input_stream(handles[-1], compression)

        try:
            if kind == "parquet":
                yield from parquet_chunks(path, opened(), wanted, keep_all, advance)
                return
            done = 0
            if kind == "jsonl":
                chunks = jsonl_chunks(path, opened(), None if keep_all else paths, spec)
            else:
                chunks = csv_chunks(path, opened, wanted, keep_all)
                if spec is not None:
                    ahead = stack.enter_context(closing(_stored_chunks(path, paths)))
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
