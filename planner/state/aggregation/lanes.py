"""Arithmetic on one tile's totals: eight counts, eight sums with their rounding errors, and eight maxima.

Nothing is ever subtracted, so a value that has left a window leaves no trace. Carrying the error makes a sum
independent of how its terms were grouped.
"""

from typing import Any

import numpy as np

from f3.planner.opcodes import COUNTS, MAXIMA, ROW_SEQ, SUM_ERRORS, SUMS, TILE_SIZE
from f3.planner.simd.intrinsics import Lanes, as_float, cell, choose, fma, greater, load, splat, store
from f3.planner.simd.jit import inline, wide
from f3.planner.simd.steps import exact_sum

Totals = tuple[Lanes, Lanes, Lanes, Lanes]


@inline
def nothing() -> Totals:
    return splat(0.0), splat(0.0), splat(0.0), splat(-np.inf)


@inline
def read(array: Any, at: int) -> Totals:
    return load(array, at + COUNTS), load(array, at + SUMS), load(array, at + SUM_ERRORS), load(array, at + MAXIMA)


@inline
def write(array: Any, at: int, totals: Totals) -> None:
    store(array, at + COUNTS, totals[0])
    store(array, at + SUMS, totals[1])
    store(array, at + SUM_ERRORS, totals[2])
    store(array, at + MAXIMA, totals[3])


@inline
def merged(a: Totals, b: Totals) -> Totals:
    total, error = exact_sum(a[1], b[1])
    return a[0] + b[0], total, a[2] + (b[2] + error), greater(a[3], b[3])


@inline
def renormalised(totals: Totals) -> Totals:
    """Moves what it can of each sum's error into the sum, since the error is exact only while it is small."""
    total, error = exact_sum(totals[1], totals[2])
    return totals[0], total, error, totals[3]


@inline
def unpack(tiles: Any, index: int) -> Any:
    """A tile as plain values, which a loop over rows can keep in registers."""
    tile = tiles[np.uint64(index)]
    columns = wide(tile.columns[0]), wide(tile.columns[1]), wide(tile.columns[2]), wide(tile.columns[3])
    choices = tile.sum_low, tile.sum_high, tile.squared, tile.max_low, tile.max_high, tile.negated
    return columns, choices, wide(tile.mask), wide(tile.shift), index * TILE_SIZE


@inline
def of_row(rows: Any, row: int, tile: Any, buckets: Any) -> Totals:
    """The totals of one row. A row whose sequence number is -1 - i stands for the events folded into bucket i."""
    columns, (sum_low, sum_high, squared, max_low, max_high, negated), mask_column, shift, offset = tile
    start = row * rows.shape[1]
    if cell(rows, start + ROW_SEQ) < 0:
        return read(buckets, (-1 - cell(rows, start + ROW_SEQ)) * buckets.shape[1] + offset)
    mask = cell(rows, start + mask_column) >> shift
    a, b = splat(as_float(cell(rows, start + columns[0]))), splat(as_float(cell(rows, start + columns[1])))
    c, d = splat(as_float(cell(rows, start + columns[2]))), splat(as_float(cell(rows, start + columns[3])))
    zero, one = splat(0.0), splat(1.0)
    summed = choose(mask >> SUMS, choose(sum_high, choose(sum_low, d, c), choose(sum_low, b, a)), zero)
    factor = choose(squared, summed, one)
    product = summed * factor
    ranked = choose(max_high, choose(max_low, d, c), choose(max_low, b, a))
    ranked = choose(mask >> MAXIMA, choose(negated, zero - ranked, ranked), splat(-np.inf))
    return choose(mask >> COUNTS, one, zero), product, fma(summed, factor, zero - product), ranked


@inline
def with_rows(totals: Totals, rows: Any, start: int, end: int, tile: Any, buckets: Any) -> Totals:
    for row in range(start, end):
        totals = merged(totals, of_row(rows, row, tile, buckets))
    return totals
