"""Recognises times that were counted in another unit than the declared one, or that are dates written as numbers."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import pyarrow as pa

from f3.artifacts.durations import DAY_US, SECOND_US
from f3.artifacts.graph.schema import TIME, SourceSpec, list_of
from f3.processor.codecs.events.values import UNIT_NS

UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
LIKELY_FROM_US, LIKELY_UNTIL_US = 10_000 * DAY_US, 47_000 * DAY_US  # From 1997 to 2098.
MAX_DAY_NUMBER = 60_000  # Counted from 1970, as Debezium does, or from 1900, as spreadsheets do.
DATE_FORMS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # By their digits.


def likely_unit(counts: Sequence[float]) -> str | None:
    """The one unit in which all these counts since 1970 are times of our own age, if any."""
    for unit, unit_ns in UNIT_NS.items():
        if all(LIKELY_FROM_US < count * unit_ns / 1000 < LIKELY_UNTIL_US for count in counts):
            return unit
    return None


def misread_columns(events: pa.Table, spec: SourceSpec) -> dict[str, str]:
    """By path, what `misread_times` says of the event time and of each field that is a time."""
    is_recent = len(events) > 0 and events[TIME][0].as_py() > LIKELY_FROM_US
    found = {spec.time: misread_times(events[TIME], spec.time_unit)}
    for path, kind in spec.fields.items():
        if kind == "time" and not list_of(path):
            found[path] = misread_times(events[path], spec.time_unit, is_recent)
    return {path: words for path, words in found.items() if words}


def misread_times(times: pa.ChunkedArray, time_unit: str, may_count_days: bool = False) -> str | None:
    """If the first times seem to be misread: how, and the way out, as words that follow the field's name.

    Made-up times can fall in the same stretches of 1970, but those tend to start on a round time. Only the
    caller can tell them from counts of days.
    """
    first: list[int] = times[:100].drop_null().cast("int64").to_pylist()
    if not first or max(first) > LIKELY_FROM_US:
        return None
    counts = [time_us * 1000 // UNIT_NS[time_unit] for time_us in first]
    round_us = SECOND_US if max(first) < DAY_US else 60 * SECOND_US
    are_days = may_count_days and 1_000 < max(map(abs, counts)) < MAX_DAY_NUMBER
    if (are_days or all(map(_spells_a_date, counts))) and any(time_us % round_us for time_us in first):
        return (
            f"looks like dates written as numbers, but digits count {UNIT_NAMES[time_unit]} since 1970; "
            "write times like 2026-01-31T09:30:00Z"
        )
    if (unit := likely_unit(counts)) and min(first) % round_us:
        return (
            f"falls in early 1970, as {UNIT_NAMES[unit]} do when read as {UNIT_NAMES[time_unit]}; "
            f'declare time_unit="{unit}"'
        )
    return None


def _spells_a_date(count: int) -> bool:
    with suppress(KeyError, ValueError):
        return 1990 <= datetime.strptime(str(count), DATE_FORMS[len(str(count))]).year < 2100
    return False
