"""What a step of a plan can do, and the constants that plans and kernels agree on."""

from enum import IntEnum
from typing import Any, cast

from f3.artifacts.graph.operations import OPERATIONS

_MOVES = ("load_column", "load_cell", "store_column", "store_cell", "emit")
_INTERNAL = ("to_code", "to_number", "reflect", "mix", "bucket", "variance", "set_bit")
# An operation that needs no lowering is a step under its own name.
Op = cast(Any, IntEnum)("Op", [*_MOVES, *_INTERNAL, *OPERATIONS], module=__name__)

# A step is an opcode, its output, and operands: slots, then whole numbers.
STEP_WIDTH = 8
# Events go through the steps a block at a time, each in a lane of its own.
BLOCK = 64

# A value is 64 bits: a float64 "number", or an int64 "code" for what must stay exact (ids, hashed text).
# Null is one NaN for both, and -0.0 never occurs, so that equality is equality of bits.
NULL = 0x7FF8_0000_0000_0000

# A tile is eight counts, eight sums and eight maxima that one pass over some events computes together.
TILE_LANES = 8
TILE_COLUMNS = 4
COUNTS, SUMS, SUM_ERRORS, MAXIMA = (part * TILE_LANES for part in range(4))
TILE_SIZE = 4 * TILE_LANES

# What can be asked of a series of values.
FIRST, LAST, DISTINCT, QUANTILE, TOP_K = range(5)

# The first two columns of every stored row.
ROW_TIME, ROW_SEQ = range(2)
NEVER = 2**62
