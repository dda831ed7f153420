"""Vectors as a consumer sees them: a matrix, with what is known of each row."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.errors import F3Error, choose_from
from f3.artifacts.graph.schema import list_of
from f3.processor.codecs.vectors import binary_form, carry
from f3.processor.codecs.vectors.binary_form import Floats, Headers
from f3.processor.codecs.vectors.codec import read_key
from f3.processor.codecs.vectors.spans import Ints, offsets_of


class Event(NamedTuple):
    """One triggering event, and its rows of the batch: exactly one, unless the model has `each`."""

    id: str | None
    key: str | None
    time: int
    rows: slice


class VectorBatch:
    """Vectors of one layout. `values`, `ids`, `keys`, `times` and `carried` all go row by row.

    A batch is false if it holds no events. All but the values is decoded when first used.
    """

    def __init__(self, layout: Layout, keys: list[bytes | None], payloads: list[bytes], headers: Headers) -> None:
        """Takes sound binary records, with the parts of each event together and in order."""
        self.layout = layout
        self.names = layout.names
        self.values: Floats = binary_form.read_values(layout, headers, payloads)  # NaN is null.
        self._keys, self._payloads, self._headers = keys, payloads, headers
        self._rows: Ints = headers["rows"].astype(np.int64)

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        return cls(layout, [], [], binary_form.read_headers([]))

    @cached_property
    def ids(self) -> list[str | None]:
        return self._for_each_row(binary_form.read_ids(self._headers, self._payloads))

    @cached_property
    def keys(self) -> list[str | None]:
        return self._for_each_row(list(map(read_key, self._keys)))

    @cached_property
    def times(self) -> Ints:
        """Event times, in microseconds since 1970, UTC."""
        return np.repeat(self._headers["time"], self._rows)

    @cached_property
    def carried(self) -> dict[str, pa.Array]:
        """The model's `carry` fields, by path."""
        try:
            tails = binary_form.read_carried(self._headers, self._payloads)
            fields = carry.decode(self.layout, tails, self._rows)
        except ValueError as error:
            raise F3Error(f"a vector of {self.layout.model!r} is malformed: {error}") from None
        records = np.repeat(np.arange(len(self._rows)), self._rows)
        return {path: field if list_of(path) else field.take(records) for path, field in fields.items()}

    def events(self) -> Iterator[Event]:
        """Each event in turn, those with no rows too."""
        ids = binary_form.read_ids(self._headers, self._payloads)
        bounds = offsets_of(self._rows).tolist()
        times, parts = self._headers["time"].tolist(), self._headers["parts"].tolist()
        for first in np.flatnonzero(self._headers["part"] == 0).tolist():
            rows = slice(bounds[first], bounds[first + parts[first]])
            yield Event(ids[first], read_key(self._keys[first]), times[first], rows)

    def select(self, names: Sequence[str], missing_as_null: bool = False) -> Self:
        """The batch with only these columns, in this order. A missing one raises F3Error, or else is null."""
        selected, values, known = copy(self), self.values, self.names
        if missing_as_null and (missing := set(names).difference(known)):
            values = np.pad(values, ((0, 0), (0, len(missing))), constant_values=np.nan)
            known = (*known, *missing)
        selected.values = values[:, column_numbers(self.layout.model, known, names)]
        selected.names = tuple(names)
        return selected

    def to_arrow(self) -> pa.Table:
        """`$id`, `$key`, `$time`, carried fields as `$carry.<path>`, then the features. NaN becomes null."""
        about = {
            "$id": pa.array(self.ids, pa.string()),
            "$key": pa.array(self.keys, pa.string()),
            "$time": pa.array(self.times, carry.ARROW_TYPES["time"]),
        }
        about |= {f"$carry.{path}": field for path, field in self.carried.items()}
        columns = [pa.array(column, from_pandas=True) for column in np.ascontiguousarray(self.values.T)]
        return pa.table([*about.values(), *columns], names=[*about, *self.names])

    def to_pandas(self) -> Any:
        """The columns of `to_arrow`. Carried integers stay exact beside nulls. Needs pandas."""
        import pandas as pd

        return self.to_arrow().to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)

    def __getitem__(self, name: str) -> Floats:
        [column] = column_numbers(self.layout.model, self.names, [name])
        return self.values[:, column]

    def __len__(self) -> int:
        return len(self.values)

    def __bool__(self) -> bool:
        return bool(self._payloads)

    def __repr__(self) -> str:
        return f"<VectorBatch of {self.layout.model!r}: {len(self)} rows, {len(self.names)} columns>"

    def _for_each_row(self, of_records: list[str | None]) -> list[str | None]:
        return np.repeat(np.array(of_records, object), self._rows).tolist() if self.layout.each else of_records


def column_numbers(model: str, names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    if isinstance(wanted, str):
        raise F3Error(f"give the columns as a list, like [{wanted!r}]")
    numbers = {name: number for number, name in enumerate(names)}
    for name in wanted:
        if name not in numbers:
            raise F3Error(f"these vectors of {model!r} have no column {name!r}; {choose_from(name, names)}")
    return [numbers[name] for name in wanted]
