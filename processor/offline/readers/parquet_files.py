"""Parquet, a batch of rows at a time."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from f3.artifacts.errors import F3Error
from f3.processor.offline.readers.chunks import CHUNK_ROWS, InputChunk, at_least_one, chunk_of, places_of
from f3.processor.offline.readers.frames import range_index, with_range_index
from f3.processor.progress_callback import Advance

MAGIC = b"PAR1"
OPTIONS = {"coerce_int96_timestamp_unit": "us", "pre_buffer": False, "buffer_size": 1 << 20}


def parquet_chunks(
    path: Path, handle: pa.NativeFile, wanted: list[str], keep_all: bool, advance: Advance
) -> Iterator[InputChunk]:
    file = _opened(path, handle, wanted)
    schema, done = file.schema_arrow, 0
    index = range_index(schema, file.metadata.num_rows, wanted)
    names = [*schema.names, *index]
    places = places_of(wanted, names, path, keep_all)
    read = list({names[place] for place in places.values()} - index.keys())
    rows = max(file.metadata.num_rows, 1)
    row_bytes = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)) / rows
    batch_rows = max(16, min(CHUNK_ROWS, int((16 << 20) / max(row_bytes, 1))))
    batches = file.iter_batches(batch_rows, columns=read) if file.metadata.num_rows else iter(())
    for batch in at_least_one(batches, schema):
        yield chunk_of(with_range_index(batch, index, done), done + 1, names, places)
        done += len(batch)
        advance(handle.size() * len(batch) // rows)


def _opened(path: Path, handle: pa.NativeFile, wanted: list[str]) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(handle, **OPTIONS)
    except pa.ArrowNotImplementedError:
        # Polars notes a 128-bit integer in the Arrow schema that it stores, and Arrow then opens no column at all.
        # With that note under another name, Arrow goes by Parquet's own types, in which such a column is 16 bytes.
        size = int.from_bytes(handle.read_at(4, handle.size() - 8), "little") + 8
        footer = handle.read_at(size, handle.size() - size).replace(b"ARROW:schema", b"ARROW:unused")
        file = pq.ParquetFile(handle, metadata=pq.read_metadata(pa.BufferReader(MAGIC + footer)), **OPTIONS)
    for name, place in places_of(wanted, file.schema_arrow.names, path).items():
        if file.schema_arrow.types[place] == pa.binary(16):
            raise F3Error(f"{name!r} in {path} has 128-bit integers; cast it to text or to 64 bits")
    return file
