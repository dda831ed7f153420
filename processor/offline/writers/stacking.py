"""Stacks short matrices into tall ones in column order.

Arrow spends microseconds on each column of each table. The engine hands over a wide model's vectors a few rows
at a time, and a table for each would cost ten times what computing them did.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Matrix = NDArray[np.float32]

TALL_ROWS = 1_500  # Such a matrix is worth passing on as it is.
STACK_VALUES = 1 << 23
MIN_STACK_ROWS = 4_112  # Not a power of two, or the columns would compete for the same cache lines.
STRIPE_ROWS = 64  # Turned from rows into columns at once, which then stay in the cache.


def stacked(pieces: Iterable[tuple[pa.Table, Matrix]], expected_rows: int) -> Iterator[tuple[pa.Table, list[pa.Array]]]:
    """Joins pieces of rows and their vectors into taller ones, in order, with an array for each feature."""
    held: list[pa.Table] = []
    stack, filled = np.empty((0, 0), np.float32), 0
    for rows, values in pieces:
        count, width = values.shape
        is_ready = count >= TALL_ROWS and values.flags.f_contiguous
        if held and (is_ready or filled + count > len(stack)):
            yield pa.concat_tables(held).combine_chunks(), _columns(stack, filled)
            held, filled = [], 0
        if is_ready:
            yield rows, _columns(values, count)
            continue
        if not held:
            height = min(max(STACK_VALUES // width, MIN_STACK_ROWS), expected_rows)
            stack = np.empty((max(height, count), width), np.float32, order="F")
        _copy(values, stack[filled : filled + count])
        held.append(rows)
        filled += count
    if held:
        yield pa.concat_tables(held).combine_chunks(), _columns(stack, filled)


def _copy(values: Matrix, target: Matrix) -> None:
    step = len(values) + 1 if values.flags.f_contiguous else STRIPE_ROWS
    for start in range(0, len(values), step):
        target[start : start + step] = values[start : start + step]


def _columns(matrix: Matrix, count: int) -> list[pa.Array]:
    flat = pa.array(matrix.ravel("F"))
    return [flat.slice(column * len(matrix), count) for column in range(matrix.shape[1])]
