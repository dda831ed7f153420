"""Rows as JSON objects that decode to the values that the rows themselves do."""

from base64 import b64encode
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from functools import partial
from itertools import repeat

import orjson

from f3.processor.codecs.events.columns import Values, python_values
from f3.processor.codecs.events.values import plain_value


def json_rows(columns: Mapping[str, Values], count: int) -> list[bytes]:
    if not columns:
        return [b"{}"] * count
    rows = zip(*map(python_values, columns.values()), strict=True)
    return list(map(_dumps, map(dict, map(zip, repeat(list(columns)), rows))))


def with_members(lines: list[bytes], members: Mapping[str, object]) -> list[bytes]:
    """Each object with these members first, so that any of its own with the same name counts instead."""
    opening = _dumps(members).removesuffix(b"}") + b","
    return [opening + line.lstrip()[1:] if line.lstrip().startswith(b"{") else line for line in lines]


def _spelt(value: object) -> object:
    """For what JSON has no type for."""
    if isinstance(value, bytes | Decimal):
        try:
            return plain_value(value)
        except UnicodeDecodeError as error:
            return {"base64": b64encode(error.object).decode()}
    return value.isoformat() if isinstance(value, datetime) else str(value)


_dumps = partial(orjson.dumps, default=_spelt, option=orjson.OPT_NON_STR_KEYS)
