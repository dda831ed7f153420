"""What one value means as each declared type. Messages, files and dataframes all go by these rules.

Each rule returns the value, or None for null, and raises ValueError for a value of the wrong type.
"""

import math
from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from uuid import UUID

import numpy as np

from f3.artifacts.graph.schema import EARLIEST_US as EARLIEST_US
from f3.artifacts.graph.schema import EPOCH as EPOCH
from f3.artifacts.graph.schema import LATEST_US as LATEST_US
from f3.artifacts.graph.schema import MICROSECOND as MICROSECOND
from f3.artifacts.graph.schema import Type
from f3.processor.codecs.events.limits import MAX_TEXT_BYTES

UNIT_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
MAX_EXACT_FLOAT = 2**53  # From here on, a float no longer says which integer was meant.
# How exports spell a missing number, flag or time. In a text field they stay text: NA is also Namibia.
NULL_WORDS = frozenset({"", "null", "none", "na", "n/a", "#n/a", "<na>", "nan", "nat", "\\n"})
BOOL_WORDS = {"true": True, "t": True, "yes": True, "false": False, "f": False, "no": False}


def rule_for(kind: Type, time_unit: str) -> Callable[[object], object]:
    if kind == "time":
        return partial(as_time_us, unit_ns=UNIT_NS[time_unit])
    return {"str": as_text, "int": as_int, "float": as_float, "bool": as_bool}[kind]


def as_text(value: object) -> str | None:
    value = _plain(value)
    if isinstance(value, str):
        text = value
    elif isinstance(value, date):
        text = value.isoformat()
    elif (whole := _whole_number(value)) is not None:
        text = str(whole)
    else:
        return None
    if len(text.encode()) > MAX_TEXT_BYTES:  # Encoding also refuses what is not Unicode.
        raise ValueError
    return text


def as_int(value: object) -> int | None:
    whole = _whole_number(_spelt_number(_plain(value)))
    if whole is not None and not -(2**63) <= whole < 2**63:
        raise ValueError
    return whole


def as_float(value: object) -> float | None:
    number = _number(_spelt_number(_plain(value)))
    try:
        return None if number is None else float(number)
    except OverflowError:
        return None


def as_bool(value: object) -> bool | None:
    value = _plain(value)
    if isinstance(value, str):
        value = BOOL_WORDS.get(value.strip().lower(), value)
    if isinstance(value, bool):
        return value
    number = _number(_spelt_number(value))
    if number not in (None, 0, 1):
        raise ValueError
    return None if number is None else bool(number)


def as_time_us(value: object, unit_ns: int) -> int | None:
    """Microseconds since 1970, rounded down, from ISO 8601 text or a count of units. No zone means UTC."""
    value = _plain(value)
    if isinstance(value, str) and "-" in value[4:6]:
        value = datetime.fromisoformat(value.strip().removesuffix(" UTC"))
    if isinstance(value, datetime):
        time_us = ((value if value.tzinfo else value.replace(tzinfo=UTC)) - EPOCH) // MICROSECOND
    elif isinstance(value, date):
        time_us = (value - EPOCH.date()) // MICROSECOND
    elif (count := _number(_spelt_number(value))) is None:
        return None
    elif isinstance(count, int):
        time_us = count * unit_ns // 1000
    else:
        # By its digits: the float nearest to 1700000000.000001 s lies just below that microsecond.
        time_us = math.floor(Decimal(repr(count)) * unit_ns / 1000)
    if not EARLIEST_US <= time_us <= LATEST_US:
        raise ValueError
    return time_us


def _plain(value: object) -> object:
    """What Avro, Parquet and dataframes hold, as JSON would carry it."""
    if value is None or type(value) in (str, int, float):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Decimal | UUID):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def _spelt_number(value: object) -> object:
    """The number that a text spells. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text in NULL_WORDS:
        return None
    if "_" in text or not text.isascii():  # Python would read 1_000, and the digits of every script.
        raise ValueError
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _number(value: object) -> int | float | None:
    if value is None:
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bool) or not isinstance(value, int):
        raise ValueError
    return value


def _whole_number(value: object) -> int | None:
    number = _number(value)
    if not isinstance(number, float):
        return number
    if not number.is_integer() or abs(number) >= MAX_EXACT_FLOAT:
        raise ValueError
    return int(number)
