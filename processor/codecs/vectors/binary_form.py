"""The binary record: a header, rows of float32, the event's id, then the carried fields."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import ID, TIME
from f3.processor.codecs.vectors import carry
from f3.processor.codecs.vectors.spans import (
    Ints,
    Spans,
    as_list,
    as_spans,
    concatenate,
    cut,
    lengths_of,
    offsets_of,
    whole,
)

Floats = NDArray[np.float32]
Headers = NDArray[np.void]

MAGIC = 0xF3
VERSION = 1
HEADER = np.dtype(
    [
        ("magic", "u1"),
        ("version", "u1"),
        ("id_bytes", "<u2"),
        ("columns", "<u4"),
        ("layout", "<i8"),
        ("time", "<i8"),
        ("rows", "<u4"),
        ("part", "<u2"),  # An event too large for one record is cut, between rows, into parts.
        ("parts", "<u2"),
    ]
)
VALUE = np.dtype("<f4")
MAX_ID_BYTES = 0xFFFF
MAX_ROWS = 1_000_000


class Vector(NamedTuple):
    """What one record says without its layout."""

    layout_id: int
    time: int
    id: str | None
    values: Floats  # Rows by columns. There is one row, unless the model has `each`.
    part: int
    parts: int


def encode(
    layout: Layout, events: pa.Table, values: Floats, counts: Ints, part: Any = 0, parts: Any = 1
) -> list[bytes]:
    """One record for each event, whatever its size. `part` and `parts` are numbers, or one for each."""
    return as_list(concatenate(pieces_of(layout, events, values, counts, part, parts)))


def pieces_of(
    layout: Layout, events: pa.Table, values: Floats, counts: Ints, part: Any = 0, parts: Any = 1
) -> list[Spans]:
    """Builds each record by joining its row of every piece."""
    same_for_all = np.array([(MAGIC, VERSION, 0, len(layout.names), layout.id, 0, 0, 0, 0)], HEADER)
    headers = np.frombuffer(bytearray(same_for_all.tobytes()) * len(events), HEADER)
    headers["time"], headers["rows"] = whole(events[TIME]).to_numpy(), counts
    headers["part"], headers["parts"] = part, parts
    pieces = [
        cut(headers.view(np.uint8), np.arange(len(events) + 1) * HEADER.itemsize),
        cut(values.astype(VALUE, copy=False), offsets_of(counts) * (len(layout.names) * VALUE.itemsize)),
    ]
    if ID in events.column_names:
        ids = whole(events[ID])
        pieces.append(as_spans(ids.fill_null("") if ids.null_count else ids))
        headers["id_bytes"] = lengths_of(pieces[-1])  # The first piece is a view, and sees this.
    return pieces + carry.encode(layout, events, counts)


def check_version(version: int) -> None:
    if version > VERSION:
        raise F3Error(f"these vectors are in format {version}, which is newer than this f3; upgrade f3")


def read_one(payload: bytes) -> Vector:
    """Raises F3Error for anything but a binary record of this version."""
    magic, version, id_bytes, columns, layout_id, time, rows, part, parts = read_headers([payload]).item(0)
    check_version(version if magic == MAGIC else 0)
    end = HEADER.itemsize + rows * columns * VALUE.itemsize
    if (magic, version) != (MAGIC, VERSION) or len(payload) < end + id_bytes:
        raise F3Error("this record is not a binary f3 vector; check the topic and the model's format")
    values = np.frombuffer(payload, VALUE, rows * columns, HEADER.itemsize).reshape(rows, columns)
    return Vector(layout_id, time, payload[end : end + id_bytes].decode(errors="replace") or None, values, part, parts)


def read_headers(payloads: list[bytes]) -> Headers:
    """Each record's header, unchecked: a record that is too short reads as if padded with zeros."""
    return np.array(payloads, f"S{HEADER.itemsize}").view(HEADER)


def are_sound(layout: Layout, headers: Headers, payloads: list[bytes]) -> NDArray[np.bool_]:
    """Which records fit the layout and hold all that their header promises."""
    sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
    rows = headers["rows"]
    sound: NDArray[np.bool_] = (
        (headers["magic"] == MAGIC)
        & (headers["columns"] == len(layout.names))
        & (rows <= MAX_ROWS if layout.each else (rows == 1) & (headers["parts"] == 1))
        & (headers["part"] < headers["parts"])
        & (_values_end(headers) + headers["id_bytes"] <= sizes)
    )
    return sound


def read_values(layout: Layout, headers: Headers, payloads: list[bytes]) -> Floats:
    """The rows of sound records, in one matrix."""
    width = len(layout.names)
    if layout.each is None:
        # NumPy cuts each record to this length as it copies it, so the values are copied only once.
        records = np.array(payloads, f"S{HEADER.itemsize + width * VALUE.itemsize}")
        matrix: Floats = records.view(np.dtype([("header", HEADER), ("values", VALUE, (width,))]))["values"]
        return matrix
    ends = _values_end(headers).tolist()
    rows = bytearray().join(memoryview(p)[HEADER.itemsize : end] for p, end in zip(payloads, ends, strict=True))
    return np.frombuffer(rows, VALUE).reshape(int(headers["rows"].sum()), width)


def read_ids(headers: Headers, payloads: list[bytes]) -> list[str | None]:
    starts = _values_end(headers)
    bounds = zip(payloads, starts.tolist(), (starts + headers["id_bytes"]).tolist(), strict=True)
    return [payload[start:end].decode(errors="replace") or None for payload, start, end in bounds]


def read_carried(headers: Headers, payloads: list[bytes]) -> Spans:
    starts = (_values_end(headers) + headers["id_bytes"]).tolist()
    return pa.array([p[start:] for p, start in zip(payloads, starts, strict=True)], pa.large_binary())


def _values_end(headers: Headers) -> Ints:
    ends: Ints = HEADER.itemsize + headers["rows"].astype(np.int64) * headers["columns"] * VALUE.itemsize
    return ends
