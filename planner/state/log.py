"""The arrays that hold each key's events, and their growth and expiry."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from f3.planner.batches import Ints
from f3.planner.opcodes import NEVER, NULL
from f3.planner.simd.arrays import aligned, move, with_room
from f3.planner.state import btree_rows
from f3.planner.state.aggregation.value_counts import clear_tallies
from f3.planner.state.aggregation.value_trie import EMPTY_TALLY, TRIE_HEADER
from f3.planner.state.btree import (
    COUNTERS_SIZE,
    FREE_NODE,
    FREE_SUMMARY,
    KEY,
    KEYS,
    LEAF_ROWS,
    LIVE_NODES,
    LIVE_ROWS,
    MAX_DEPTH,
    NODE,
    NONE,
    TREES,
    USED_NODES,
    USED_ROWS,
    USED_SUMMARIES,
    BTrees,
)
from f3.planner.state.keys import rehash

MAX_KEY_LOAD = 0.7
KEY_SWEEPS = 8
ROWS_PER_PIECE = 1 << 16
KEYS_MEASURED_AT_ONCE = 1 << 12
_EMPTY_KEY = np.array([(NULL, NONE, NONE, NONE, NONE)], KEY)


class Log:
    def __init__(self, row_width: int) -> None:
        counters = np.zeros(COUNTERS_SIZE, np.int64)
        counters[FREE_NODE:] = NONE
        rows = aligned((4 * LEAF_ROWS, row_width), np.int64)
        self.btrees = BTrees(_empty_keys(16), aligned((4 * MAX_DEPTH,), NODE), rows, aligned((1, 0)), counters)
        self._busy_keys = self._counted_at_nodes = 0
        self.reset_caches(0, 0)

    @property
    def live_rows(self) -> int:
        return int(self.btrees.counters[LIVE_ROWS])

    @property
    def live_keys(self) -> int:
        return int(self.btrees.counters[TREES])

    @property
    def busy_keys(self) -> int:
        """About how many keys have several leaves. They are counted again when their nodes have grown by a quarter."""
        keys, nodes = self.btrees.keys, int(self.btrees.counters[LIVE_NODES]) - self.live_keys
        if nodes * 4 > self._counted_at_nodes * 5 + len(keys) // 256:
            self._busy_keys, self._counted_at_nodes = int(np.count_nonzero(keys["root"] != keys["tail"])), nodes
        return self._busy_keys

    @property
    def used_rows(self) -> Ints:
        """The pool up to its high-water mark, freed rows included."""
        rows: Ints = self.btrees.rows[: self.btrees.counters[USED_ROWS]]
        return rows

    @property
    def nbytes(self) -> int:
        keys, nodes, _, summaries, counters = self.btrees
        pools = (self.used_rows, nodes[: counters[USED_NODES]], summaries[: counters[USED_SUMMARIES]])
        return sum(
            array.nbytes for array in (*pools, keys, self.tallies, self.trie_nodes[: self.trie_nodes[0]["total"]])
        )

    def reset_caches(self, summary_width: int, tallies_per_key: int) -> None:
        """Drops all summaries and tallies. They are made again when they are next needed."""
        _, nodes, _, summaries, counters = self.btrees
        nodes["summary"][: counters[USED_NODES]], nodes["fresh"][: counters[USED_NODES]] = NONE, False
        counters[USED_SUMMARIES], counters[FREE_SUMMARY] = 0, NONE
        if summaries.shape[1] != summary_width:
            self.btrees = self.btrees._replace(summaries=aligned((len(summaries), summary_width)))
        self.tallies = np.tile(EMPTY_TALLY, (len(self.btrees.keys), tallies_per_key))
        self.trie_nodes = TRIE_HEADER.copy()

    def widen(self, row_width: int) -> None:
        rows = aligned((len(self.btrees.rows), row_width), np.int64)
        move(self.btrees.rows, rows, len(self.used_rows))
        self.btrees = self.btrees._replace(rows=rows)

    def expect(self, rows: int, bare_keys: int = 0) -> None:
        """Reserves room for a batch's new keys and tallies, since kernels cannot pause to grow those."""
        counters = self.btrees.counters
        if counters[KEYS] + rows + bare_keys > MAX_KEY_LOAD * len(self.btrees.keys):
            self._rehash(rows + bare_keys)
        if self.tallies.size:
            needed = 2 * self.tallies.shape[1] * (self.live_rows + rows) + 1
            self.trie_nodes = with_room(self.trie_nodes, needed, self.trie_nodes[0]["total"])

    def grow(self) -> None:
        """Makes room for at least one more row."""
        keys, nodes, rows, summaries, counters = self.btrees
        nodes = with_room(nodes, counters[USED_NODES] + MAX_DEPTH, counters[USED_NODES])
        rows = with_room(rows, counters[USED_ROWS] + LEAF_ROWS, counters[USED_ROWS])
        summaries = with_room(
            summaries, 2 * (counters[LIVE_NODES] - counters[TREES] + MAX_DEPTH), counters[USED_SUMMARIES]
        )
        self.btrees = BTrees(keys, nodes, rows, summaries, counters)

    def _rehash(self, spare: int) -> None:
        """Rebuilds the table of keys with room for `spare` more, dropping the keys that have no events."""
        size = 1 << int((self.live_keys * 1.25 + spare) / MAX_KEY_LOAD + 16).bit_length()
        keys, moved_from = _empty_keys(size), np.full(size, NONE, np.int32)
        self.btrees.counters[KEYS] = rehash(self.btrees.keys, keys, moved_from)
        self.btrees = self.btrees._replace(keys=keys)
        tallies = np.tile(EMPTY_TALLY, (size, self.tallies.shape[1]))
        if tallies.size:
            tallies[moved_from != NONE] = self.tallies[moved_from[moved_from != NONE]]
        self.tallies = tallies

    def drop_before(self, time_us: int, keeps_latest: bool = False, codes: Ints | None = None) -> None:
        """Frees the rows before a time, of all keys or only of `codes`."""
        keys = self.btrees.keys
        chosen = keys["root"] != NONE
        if codes is not None:
            chosen &= np.isin(keys["code"], codes)
        if self.tallies.size:
            clear_tallies(self.tallies, self.trie_nodes, time_us)
        btree_rows.drop_rows(self.btrees, np.flatnonzero(chosen), time_us, keeps_latest)

    def codes(self) -> Ints:
        """The keys that have rows, interleaved: in the table's order they would crowd one end of a growing copy."""
        keys = self.btrees.keys
        codes = keys["code"][keys["root"] != NONE]
        return np.concatenate([codes[start::KEY_SWEEPS] for start in range(KEY_SWEEPS)])

    def codes_since(self, seq: int) -> Ints:
        """The keys that have a row from a sequence number on."""
        codes = self.codes()
        recent: Ints = codes[self.measure(codes, seq)[1] > 0]
        return recent

    def measure(self, codes: Ints, since_seq: int = NEVER) -> tuple[Ints, Ints]:
        """How many rows each key has, and how many of them from a sequence number on."""
        sizes, recent = np.zeros((2, len(codes)), np.int64)
        btree_rows.measure(self.btrees, codes, since_seq, sizes, recent)
        return sizes, recent

    def pieces(self, codes: Ints, before_seq: int, columns: Sequence[int]) -> Iterator[tuple[Ints, Ints]]:
        """These keys' rows, whole keys at a time: each row's key, and the columns. Rows may be added meanwhile."""
        for start in range(0, len(codes), KEYS_MEASURED_AT_ONCE):
            some = codes[start : start + KEYS_MEASURED_AT_ONCE]
            ends = np.cumsum(self.measure(some)[0])
            cuts = np.flatnonzero(np.diff(ends // ROWS_PER_PIECE)) + 1
            for first, end in pairwise([0, *cuts, len(some)]):
                size = int(ends[end - 1] - (ends[first - 1] if first else 0))
                row_codes, out = np.empty(size, np.int64), np.empty((len(columns), size), np.int64)
                count = btree_rows.copy_out(self.btrees, some[first:end], before_seq, np.array(columns), row_codes, out)
                yield row_codes[:count], np.ascontiguousarray(out[:, :count])

    def put_back(self, codes: Ints, matrix: Ints, columns: Sequence[int]) -> None:
        """Inserts rows as `pieces` yields them. Their keys must have no tallies."""
        self.expect(0, 1 + int(np.count_nonzero(codes[1:] != codes[:-1])))
        done = 0
        while (done := btree_rows.copy_in(self.btrees, codes, matrix, np.array(columns), done)) < len(codes):
            self.grow()


def _empty_keys(size: int) -> np.ndarray:
    return np.tile(_EMPTY_KEY.view(np.int64), size).view(KEY)
