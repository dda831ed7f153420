"""XXH64, written from its specification, over whole columns."""

from typing import Any

import numpy as np

from f3.planner.simd.intrinsics import word_at
from f3.planner.simd.jit import inline, kernel, wide

U = np.uint64
P1, P2, P3 = U(0x9E3779B185EBCA87), U(0xC2B2AE3D27D4EB4F), U(0x165667B19E3779F9)
P4, P5 = U(0x85EBCA77C2B2AE63), U(0x27D4EB2F165667C5)


@inline
def _rotated(word: Any, by: Any) -> Any:
    return (word << by) | (word >> (U(64) - by))


@inline
def _round(state: Any, word: Any) -> Any:
    return _rotated(state + word * P2, U(31)) * P1


@inline
def _with_word(state: Any, word: Any) -> Any:
    return _rotated(state ^ _round(U(0), word), U(27)) * P1 + P4


@inline
def _avalanche(state: Any) -> Any:
    state = (state ^ (state >> U(33))) * P2
    state = (state ^ (state >> U(29))) * P3
    return wide(state ^ (state >> U(32)))


@inline
def mix(seed: int, code: int) -> Any:
    """XXH64 of the code's eight little-endian bytes."""
    return _avalanche(_with_word(U(seed) + P5 + U(8), U(code)))


@inline
def _hash_bytes(raw_bytes: Any, start: int, end: int) -> Any:
    at, state = start, P5
    if end - start >= 32:
        a, b, c, d = P1 + P2, P2, U(0), U(0) - P1
        while end - at >= 32:
            a, b = _round(a, word_at(raw_bytes, at, 8)), _round(b, word_at(raw_bytes, at + 8, 8))
            c, d = _round(c, word_at(raw_bytes, at + 16, 8)), _round(d, word_at(raw_bytes, at + 24, 8))
            at += 32
        state = _rotated(a, U(1)) + _rotated(b, U(7)) + _rotated(c, U(12)) + _rotated(d, U(18))
        for lane in (a, b, c, d):
            state = (state ^ _round(U(0), lane)) * P1 + P4
    state += U(end - start)
    while end - at >= 8:
        state = _with_word(state, word_at(raw_bytes, at, 8))
        at += 8
    if end - at >= 4:
        state = _rotated(state ^ (word_at(raw_bytes, at, 4) * P1), U(23)) * P2 + P3
        at += 4
    while at < end:
        state = _rotated(state ^ (U(raw_bytes[at]) * P5), U(11)) * P1
        at += 1
    return _avalanche(state)


@kernel
def hash_texts(offsets: Any, raw_bytes: Any, codes: Any) -> None:
    for row in range(len(codes)):
        codes[row] = _hash_bytes(raw_bytes, wide(offsets[row]), wide(offsets[row + 1]))
