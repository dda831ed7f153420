"""Rows as JSON objects that decode to the values that the rows themselves do."""

from base64 import b64encode
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from itertools import repeat

import orjson

from f3.processor.codecs.events.columns import Values, python_values


def json_rows(columns: Mapping[str, Values], count: int) -> list[bytes]:
    if not columns:
        return [b"{}"] * count
    rows = zip(*map(python_values, columns.values()), strict=True)
    return list(map(_dumps, map(dict, map(zip, repeat(list(columns)), rows))))


def _spelt(value: object) -> object:
    """For what JSON has no type for."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": b64encode(value).decode()}
    return value.isoformat() if isinstance(value, datetime) else str(value)


_dumps = partial(orjson.dumps, default=_spelt, option=orjson.OPT_NON_STR_KEYS)
