"""Fields that pass through a binary record exactly.

Each field has one value, or one for each row if it lies in the model's list. They are written as their
lengths (int32, -1 for null) and then their bytes.
"""

import numpy as np
import pyarrow as pa

from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.graph.schema import Type, list_of
from f3.processor.codecs.vectors.spans import Ints, Spans, contents, cut, offsets_of, pick

LENGTH = np.dtype("<i4")
NUMBERS: dict[Type, str] = {"int": "<i8", "float": "<f8", "bool": "u1", "time": "<i8"}
ARROW_TYPES: dict[Type, pa.DataType] = {
    "str": pa.large_string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "time": pa.timestamp("us", "UTC"),
}


def encode(layout: Layout, events: pa.Table, counts: Ints) -> list[Spans]:
    """Pieces that hold, when joined in order, each event's carried fields."""
    pieces = []
    for path, kind in layout.carry:
        column = events[path].combine_chunks()
        if list_of(path):
            column, bounds = column.flatten(), offsets_of(counts)
        else:
            bounds = np.arange(len(column) + 1)
        present = column.is_valid().to_numpy(zero_copy_only=False)
        lengths = np.full(len(column), -1, LENGTH)
        if kind == "str":
            data, offsets = contents(column.drop_null().cast(pa.large_binary()))
            lengths[present] = np.diff(offsets)
        else:
            data = column.drop_null().to_numpy(zero_copy_only=False).astype(NUMBERS[kind])
            lengths[present] = data.itemsize
        pieces += [cut(lengths, bounds * LENGTH.itemsize), cut(data, offsets_of(lengths.clip(0))[bounds])]
    return pieces


def decode(layout: Layout, carried: Spans, counts: Ints) -> dict[str, pa.Array]:
    """Each field with one value for each record or row. Raises ValueError if the bytes do not fit."""
    data, offsets = contents(carried)
    cursors, ends = offsets[:-1], offsets[1:]

    def take(sizes: Ints) -> np.ndarray:
        nonlocal cursors
        starts, cursors = cursors, cursors + sizes
        if (cursors > ends).any():
            raise ValueError("its carried fields are cut short")
        return contents(pick(data, starts, cursors))[0]

    fields = {}
    for path, kind in layout.carry:
        amounts = counts if list_of(path) else np.ones_like(counts)
        lengths = take(amounts * LENGTH.itemsize).view(LENGTH)
        present = lengths >= 0
        values = take(np.diff(offsets_of(lengths.clip(0))[offsets_of(amounts)]))
        if kind == "str":
            found = cut(values, offsets_of(lengths[present]))
        elif (lengths[present] == np.dtype(NUMBERS[kind]).itemsize).all():
            found = pa.array(values.view(NUMBERS[kind]))
        else:
            raise ValueError(f"its {path!r} is not of type {kind}")
        fields[path] = found.cast(ARROW_TYPES[kind]).take(pa.array(np.cumsum(present) - 1, mask=~present))
    return fields
