"""Terms become a flat list of steps over dense slots."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from struct import Struct

import numpy as np
from numpy.typing import NDArray

from f3.planner.compile.terms import Term, inputs_first
from f3.planner.opcodes import STEP_WIDTH, Op

# How a value gets into the buffer, or out of it: an opcode and the position to move it from or to.
Move = tuple[int, int]
_OPCODES: dict[str, int] = {op.name: op.value for op in Op}
# By how many numbers a step has. The rest are zeros.
_PACK = [Struct(f"={used}i{4 * (STEP_WIDTH - used)}x").pack for used in range(STEP_WIDTH + 1)]


@dataclass(frozen=True, slots=True)
class Program:
    steps: NDArray[np.int32]
    constants: NDArray[np.int64]
    slots: int


def compile_program(given: Mapping[Term, Move], wanted: Iterable[tuple[Term, Move]]) -> Program:
    """Steps that load what is given, and compute and put away what is wanted, each term once."""
    destinations: dict[Term, list[Move]] = {}
    for root, move in wanted:
        destinations.setdefault(root, []).append(move)

    steps: list[bytes] = []
    constants: list[int] = []
    # A slot is reused after its last reader, which keeps the buffer in the processor's nearest cache. Going
    # backwards, that reader is the first to be met.
    slot_of: dict[Term, int] = {}
    free: list[int] = []
    unused = count()
    for current in reversed(inputs_first(destinations, given.__contains__)):
        slot = slot_of.pop(current) if current in slot_of else free.pop() if free else next(unused)
        for opcode, position in reversed(destinations.get(current, ())):
            steps.append(_PACK[3](opcode, slot, position))
        if load := given.get(current):
            steps.append(_PACK[3](load[0], slot, load[1]))
        else:
            step = [_OPCODES[current.op], slot]
            for source in current.inputs:
                if source not in slot_of:
                    slot_of[source] = free.pop() if free else next(unused)
                step.append(slot_of[source])
            if current.params:
                step += _parameters(current, constants)
            steps.append(_PACK[len(step)](*step))
        free.append(slot)
    matrix = np.frombuffer(bytearray().join(reversed(steps)), np.int32).reshape(-1, STEP_WIDTH)
    return Program(matrix, np.array(constants, np.int64), next(unused))


def _parameters(current: Term, constants: list[int]) -> list[int]:
    """Where the term's numbers start and end in `constants`."""
    start = len(constants)
    (numbers,) = current.params
    constants += numbers if isinstance(numbers, tuple) else [numbers]
    return [start, len(constants)]
