"""Avro's logical types, read so that a value which does not fit its type spoils only its own field."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from fastavro.read import LOGICAL_READERS

from f3.processor.codecs.avro import LENIENT, MEANING, UNIT
from f3.processor.codecs.events.connect import TIME_UNITS_NS, VARIABLE_DECIMAL
from f3.processor.codecs.events.values import DAY_NS, UNIT_NS, CountedTime, Undecodable, scaled_decimal

_COUNTED = {"timestamp-nanos": UNIT_NS["ns"], "local-timestamp-nanos": UNIT_NS["ns"], **TIME_UNITS_NS}
_UNITS_NS = {
    "date": DAY_NS,
    **dict.fromkeys(("timestamp-millis", "local-timestamp-millis"), UNIT_NS["ms"]),
    **dict.fromkeys(("timestamp-micros", "local-timestamp-micros"), UNIT_NS["us"]),
    **_COUNTED,
}
_PRIMITIVES = ("int", "long", "string", "bytes", "fixed")
_VARIABLE = ("record", VARIABLE_DECIMAL)


def lenient(schema: dict[str, Any]) -> dict[str, Any]:
    """One type's schema, with LENIENT for its logical type or its Kafka Connect name, if that says how to read it."""
    kind, meaning = schema["type"], schema.get("logicalType") or schema.get("connect.name")
    plain = {name: value for name, value in schema.items() if name not in ("logicalType", MEANING, UNIT)}
    if kind in ("int", "long") and meaning in _UNITS_NS:
        return plain | {"logicalType": LENIENT, MEANING: meaning, UNIT: _UNITS_NS[meaning]}
    if (kind in _PRIMITIVES and f"{kind}-{meaning}" in LOGICAL_READERS) or (kind, meaning) == _VARIABLE:
        return plain | {"logicalType": LENIENT, MEANING: meaning}
    return plain


def _read(value: Any, schema: Any, _reader_schema: object) -> object:
    meaning = schema[MEANING]
    if meaning in _COUNTED:
        return CountedTime(value, schema[UNIT])
    with suppress(Exception):  # Such as for the time Long.MAX_VALUE, which stands for never.
        if meaning == "decimal":
            return scaled_decimal(value, int(schema.get("scale", 0)))
        if meaning == VARIABLE_DECIMAL:
            return scaled_decimal(value["value"], value["scale"])
        if meaning == "uuid":
            return UUID(bytes=value) if isinstance(value, bytes) else UUID(value)
        return LOGICAL_READERS[f"{schema['type']}-{meaning}"](value, schema, None)
    return value if isinstance(value, str) else Undecodable()


LOGICAL_READERS.update({f"{kind}-{LENIENT}": _read for kind in (*_PRIMITIVES, "record")})
