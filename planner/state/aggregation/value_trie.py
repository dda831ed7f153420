"""How often each value occurs in a window, as a binary trie over the values' bits.

Its shape depends only on the values that it holds, and it needs no balancing. Each node knows the total and the
greatest count below it, which leads straight to a rank or to the most frequent value.
"""

from typing import Any

import numpy as np

from f3.planner.opcodes import NEVER
from f3.planner.simd.intrinsics import leading_zeros
from f3.planner.simd.jit import inline, routine, wide
from f3.planner.state.btree import NONE

TWIG = np.dtype(
    [
        ("value", np.int64),  # A leaf's bits, in an order-preserving form; for a fork, the bit that it tests.
        ("low", np.int32),  # NONE for a leaf.
        ("high", np.int32),
        ("parent", np.int32),
        ("total", np.int32),
        ("most", np.int32),
    ],
    align=True,
)
# A key's tally for one view, and the times that it covers.
TALLY = np.dtype([("first", np.int64), ("last", np.int64), ("root", np.int32), ("distinct", np.int32)])
EMPTY_TALLY = np.array([(NEVER, -NEVER, NONE, 0)], TALLY)
# Twig 0 is never part of a trie. Its `total` counts the twigs handed out, and `parent` chains the freed ones.
LEDGER_TWIG = np.array([(0, NONE, NONE, NONE, 1, 0)], TWIG)
SIGN = -(2**63)


@inline
def _sortable(bits: int) -> int:
    """Floats' bits, changed so that they sort as unsigned integers."""
    return ~bits if bits < 0 else bits ^ SIGN


@inline
def _original(value: int) -> int:
    return value ^ SIGN if value < 0 else ~value


@routine
def change(twigs: Any, tally: Any, bits: int, by: int) -> None:
    """Adds or removes one occurrence of a value."""
    value, at = _sortable(bits), wide(tally.root)
    while at != NONE and twigs[at].low != NONE:
        at = wide(twigs[at].high if (value >> twigs[at].value) & 1 else twigs[at].low)
    if at == NONE or twigs[at].value != value:
        at = _graft(twigs, tally, at, value)
    leaf = twigs[at]
    leaf.most = leaf.total = leaf.total + by
    if leaf.total == 0:
        at = _prune(twigs, tally, at)
    if at != NONE:
        _add_above(twigs, _rank_above(twigs, at, by), by)


@inline
def _graft(twigs: Any, tally: Any, nearest: int, value: int) -> Any:
    added = _take(twigs, value)
    tally.distinct += 1
    if nearest == NONE:
        tally.root = added
        return added
    bit = 63 - leading_zeros(twigs[nearest].value ^ value)
    while twigs[nearest].parent != NONE and twigs[twigs[nearest].parent].value < bit:
        nearest = wide(twigs[nearest].parent)
    fork = _take(twigs, bit)
    _replace(twigs, tally, nearest, fork)
    twigs[fork].low, twigs[fork].high = (nearest, added) if (value >> bit) & 1 else (added, nearest)
    twigs[fork].total, twigs[fork].most = twigs[nearest].total, twigs[nearest].most
    twigs[nearest].parent = twigs[added].parent = fork
    return added


@inline
def _prune(twigs: Any, tally: Any, at: int) -> Any:
    """Removes a leaf, and returns what takes its fork's place."""
    fork, sibling = wide(twigs[at].parent), wide(NONE)
    tally.distinct -= 1
    if fork == NONE:
        tally.root = NONE
    else:
        sibling = twigs[fork].low + twigs[fork].high - at
        _replace(twigs, tally, fork, sibling)
        _free(twigs, fork)
    _free(twigs, at)
    return sibling


@inline
def _replace(twigs: Any, tally: Any, old: int, new: int) -> None:
    above = twigs[new].parent = twigs[old].parent
    if above == NONE:
        tally.root = new
    elif twigs[above].low == old:
        twigs[above].low = new
    else:
        twigs[above].high = new


@inline
def _rank_above(twigs: Any, at: int, by: int) -> Any:
    """Mends the forks above a twig for as long as their greatest count changes. Returns the last that it mended."""
    while twigs[at].parent != NONE:
        fork = twigs[twigs[at].parent]
        most = max(twigs[fork.low].most, twigs[fork.high].most)
        if most == fork.most:
            break
        fork.total, fork.most, at = fork.total + by, most, wide(twigs[at].parent)
    return at


@inline
def _add_above(twigs: Any, at: int, by: int) -> None:
    while twigs[at].parent != NONE:
        at = wide(twigs[at].parent)
        twigs[at].total += by


@inline
def _take(twigs: Any, value: int) -> Any:
    at = wide(twigs[0].parent)
    if at == NONE:
        at = wide(twigs[0].total)
        twigs[0].total += 1
    else:
        twigs[0].parent = twigs[at].parent
    twig = twigs[at]
    twig.value, twig.low, twig.parent, twig.total = value, NONE, NONE, 0
    return at


@inline
def _free(twigs: Any, at: int) -> None:
    twigs[at].parent, twigs[0].parent = twigs[0].parent, at


@routine
def clear(twigs: Any, tally: Any) -> None:
    at = wide(tally.root)
    while at != NONE:
        twig = twigs[at]
        if twig.low != NONE:  # Go down one side, and leave the other to be found on the way back.
            below, twig.low, twig.high = wide(twig.low), twig.high, NONE
            at = below
        else:
            above = wide(twig.parent)
            _free(twigs, at)
            at = above
    tally.first, tally.last, tally.root, tally.distinct = NEVER, -NEVER, NONE, 0


@routine
def at_rank(twigs: Any, tally: Any, rank: int) -> int:
    """The bits of the value that `rank` others come before."""
    at = tally.root
    while twigs[at].low != NONE:
        below = twigs[twigs[at].low].total
        at, rank = (twigs[at].low, rank) if rank < below else (twigs[at].high, rank - below)
    return _original(twigs[at].value)


@routine
def most_frequent(twigs: Any, tally: Any, out: Any) -> None:
    """Fills the start of `out` with bits. Each winner steps aside so that the next can be found."""
    count = min(len(out), tally.distinct)
    for rank in range(count):
        at, most = wide(tally.root), twigs[tally.root].most
        while twigs[at].low != NONE:
            at = wide(twigs[at].low if twigs[twigs[at].low].most == most else twigs[at].high)
        out[rank] = at
        if rank + 1 < count:
            twigs[at].most = 0
            _rank_above(twigs, at, wide(0))
    for rank in range(count):  # The greatest first, so that the others stop where their paths meet its.
        at = out[rank]
        out[rank], twigs[at].most = _original(twigs[at].value), twigs[at].total
        _rank_above(twigs, at, wide(0))
