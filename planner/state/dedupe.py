"""An event with the id of an earlier one, and a time within the grace of it, is a duplicate."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from f3.artifacts.graph.schema import ID, TIME, SourceSpec
from f3.planner.batches import Flags, Ints
from f3.planner.opcodes import NEVER, NULL
from f3.planner.simd.arrays import used_up, zeroed
from f3.planner.simd.arrow_columns import column_of, fill_codes
from f3.planner.state.id_table import EMPTY, MARK, copy_entries, has_id, note_ids

MAX_LOAD = 0.8
ODD_MULTIPLIER = 0x2545_F491_4F6C_DD1D  # Spreads a time over all the bits of a code.
ENTRIES_PER_PIECE = 1 << 18


class SeenIds:
    """Ids are compared by 63 bits of a hash."""

    def __init__(self, spec: SourceSpec) -> None:
        self._spec = spec
        self._table = np.zeros((16, 2), np.int64)
        self._count = 0
        self._since_us = -NEVER
        self._noted_since_copy: list[Ints] | None = None

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def __len__(self) -> int:
        return self._count

    def fresh(self, table: pa.Table, too_old: Ints | None = None) -> Flags:
        """Which rows are no duplicates. Remembers those.

        `too_old` has NEVER for a row whose like cannot have been forgotten, and else the time to remember it by.
        Such a row is compared only with others like it, so that it does not matter what has really been forgotten.
        """
        if self._spec.id is None:
            return np.ones(len(table), bool)
        self.expect(len(table))
        codes, marks, slots = np.empty((3, len(table)), np.int64)
        fill_codes(column_of(table, ID), codes)
        times = column_of(table, TIME).to_numpy().copy()
        if too_old is not None:
            rows = (too_old != NEVER) & (codes != NULL)
            codes[rows] ^= (times[rows] | 1 << 62) * ODD_MULTIPLIER
            times[rows] = too_old[rows]
        note_ids(self._table, codes, times, self._spec.grace_us, marks, slots)
        self._count += int(np.count_nonzero(slots >= 0))
        if self._noted_since_copy is not None:
            self._noted_since_copy.append(slots[slots >= 0])
        flags: Flags = slots != -1
        return flags

    def has(self, code: int, time_us: int) -> bool:
        """Whether an event with this id would be a duplicate. Remembers nothing."""
        return code != NULL and has_id(self._table, code, time_us, self._spec.grace_us)

    def expire(self, before_us: int) -> None:
        """Events before this time no longer matter. Their ids go when the table is next full."""
        self._since_us = before_us - self._spec.grace_us

    def expect(self, more: int) -> None:
        if self._count + more > MAX_LOAD * len(self._table):
            live = copy_entries(self._table, self._since_us, self._table[:0])
            # While nothing has expired yet the table is still growing, and a larger step saves copying.
            room = (live + more) * (2.0 if live == self._count < 1 << 21 else 1.3) / MAX_LOAD
            old, self._table = self._table, zeroed((int(room) + 16, 2), np.int64)
            pieces = used_up(old, len(old)) if self._noted_since_copy is None else [(0, old)]  # Unless being saved.
            self._count = sum(copy_entries(piece, self._since_us, self._table) for _, piece in pieces)
            self._noted_since_copy = None

    def pieces(self) -> Iterator[Ints]:
        """The entries as of this call, for `put_back`. More ids may be seen while they are read."""
        table, noted = self._table, list[Ints]()
        self._noted_since_copy = noted

        def read() -> Iterator[Ints]:
            try:
                for start in range(0, len(table), ENTRIES_PER_PIECE):
                    entries = table[start : start + ENTRIES_PER_PIECE]
                    older = entries[:, MARK] != EMPTY
                    for slots in noted:
                        older[slots[(slots >= start) & (slots < start + len(entries))] - start] = False
                    yield np.compress(older, entries, axis=0)
            finally:
                if self._noted_since_copy is noted:
                    self._noted_since_copy = None

        return read()

    def put_back(self, entries: Ints) -> None:
        self.expect(len(entries))
        self._count += copy_entries(entries, -NEVER, self._table)
