"""JSON's strings and numbers, read strictly. Each reader gives the position after the value, or ODD.

None of them passes a zero byte, so that is all it takes to end a message.
"""

from typing import Any

import numpy as np

from f3.planner.simd.bytes import BLOCK, byte_at, plain_run
from f3.planner.simd.intrinsics import fma
from f3.planner.simd.jit import inline, routine, wide

ODD = -1  # Not JSON, or not plain enough to be sure of.
TOO_LONG = 2**63 - 1  # Stands for digits that do not fit.
QUOTE, BACKSLASH, MINUS, PLUS, POINT, ZERO, LOWER_E, LOWER_U = b'"\\-+.0eu'
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # All that a float holds exactly.
_ESCAPED = np.zeros(256, np.int64)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -1 << 16, np.int64)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_LOWEST_CODE = np.array([0, 0x80, 0x800, 0x10000])  # By the number of UTF-8 bytes after the first.


@inline
def read_text(raw_bytes: Any, start: int) -> tuple[int, int]:
    """From after the opening quote. Also gives the size of the text, which is unescaped where it lies."""
    at = start
    while plain_run(raw_bytes, at) == BLOCK:
        at += BLOCK
    at += plain_run(raw_bytes, at)
    if byte_at(raw_bytes, at) == QUOTE:
        return at + 1, at - start
    at, end = _rest_of_text(raw_bytes, at)
    return at, end - start


@routine
def _rest_of_text(raw_bytes: Any, at: int) -> tuple[int, int]:
    to = at
    while byte_at(raw_bytes, at) != QUOTE:
        code = byte_at(raw_bytes, at)
        if 0x20 <= code < 0x80 and code != BACKSLASH:
            raw_bytes[to] = code
            at, to = at + 1, to + 1
            continue
        at, code = _escape(raw_bytes, at) if code == BACKSLASH else read_utf8(raw_bytes, at)
        if not is_character(code):
            return ODD, to
        more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        raw_bytes[to] = (0xFF80 >> more | code >> 6 * more) if more else code
        for place in range(1, more + 1):
            raw_bytes[to + place] = 0x80 | code >> 6 * (more - place) & 0x3F
        to += more + 1
    return at + 1, to


@inline
def is_character(code: int) -> Any:
    return 0 < code <= 0x10FFFF and not 0xD800 <= code < 0xE000


@routine
def _escape(raw_bytes: Any, at: int) -> tuple[int, int]:
    """Also gives the character, which is not positive if there is none."""
    if byte_at(raw_bytes, at + 1) != LOWER_U:
        return at + 2, _ESCAPED[byte_at(raw_bytes, at + 1)]
    high = low = 0
    for place in range(2, 6):
        high = high << 4 | _HEX[byte_at(raw_bytes, at + place)]
        low = low << 4 | _HEX[byte_at(raw_bytes, at + place + 6)]
    is_pair = high >> 10 == 0xD800 >> 10 and low >> 10 == 0xDC00 >> 10
    if is_pair and byte_at(raw_bytes, at + 6) == BACKSLASH and byte_at(raw_bytes, at + 7) == LOWER_U:
        return at + 12, 0x10000 + ((high & 0x3FF) << 10 | low & 0x3FF)
    return at + 6, high


@routine
def read_utf8(raw_bytes: Any, at: int) -> tuple[int, int]:
    """Like _escape, for a character of two to four bytes."""
    first = byte_at(raw_bytes, at)
    more = 1 + (first >= 0xE0) + (first >= 0xF0)
    code, is_valid = first & 0x3F >> more, 0xC0 <= first < 0xF8
    for place in range(at + 1, at + more + 1):
        is_valid &= byte_at(raw_bytes, place) >> 6 == 2
        code = code << 6 | byte_at(raw_bytes, place) & 0x3F
    return at + more + 1, code if is_valid and code >= _LOWEST_CODE[more] else ODD


@inline
def _digits(raw_bytes: Any, start: int, value: int) -> tuple[int, int]:
    """Appends one or more digits to a value."""
    at = start
    while ZERO <= byte_at(raw_bytes, at) <= ZERO + 9:
        value = value * 10 + (byte_at(raw_bytes, at) - ZERO) if value < TOO_LONG // 10 else TOO_LONG
        at += 1
    return at if at > start else ODD, value


@inline
def read_number(raw_bytes: Any, start: int) -> tuple[int, int, int, bool]:
    """From after the sign. Also gives its digits, their power of ten, and whether it is spelt as an integer."""
    whole_end, digits = _digits(raw_bytes, start, wide(0))
    if whole_end == ODD or (whole_end > start + 1 and byte_at(raw_bytes, start) == ZERO):
        return ODD, 0, 0, False
    at, power = whole_end, 0
    if byte_at(raw_bytes, at) == POINT:
        at, digits = _digits(raw_bytes, at + 1, digits)
        power = whole_end + 1 - at
    if at != ODD and byte_at(raw_bytes, at) | 0x20 == LOWER_E:
        sign = byte_at(raw_bytes, at + 1)
        at, exponent = _digits(raw_bytes, at + 1 + ((sign == MINUS) | (sign == PLUS)), wide(0))
        power += (exponent if exponent < 1 << 40 else 1 << 40) * (-1 if sign == MINUS else 1)
    return at, digits, power, at == whole_end


@inline
def nearest_float(digits: int, power: int) -> Any:
    """The float nearest to digits * 10**power, or NaN if that is in any doubt."""
    if digits >= 1 << 62 or not -len(_POWERS_OF_TEN) < power < len(_POWERS_OF_TEN):
        return np.nan
    high, scale = float(digits), _POWERS_OF_TEN[abs(power)]
    rough = high / scale if power < 0 else high * scale
    low = float(digits - wide(high))
    if low == 0:  # Both operands were exact, so it was rounded only once.
        return rough
    # What is missing from it, right to about 50 bits. That settles it, unless the sum is all but halfway.
    rest = (fma(-rough, scale, high) + low) / scale if power < 0 else fma(low, scale, fma(high, scale, -rough))
    nearest = rough + rest * (1 + 2.0**-40)
    return nearest if nearest == rough + rest * (1 - 2.0**-40) else np.nan
