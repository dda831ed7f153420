import pytest

from f3.artifacts.graph.schema import SourceSpec
from f3.processor.codecs.events.time_units import misread_columns
from tests.processor.codecs.test_decoder import decode

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
SECONDS = 1_767_225_600


def complaints(events, unit="ms"):
    spec = SourceSpec(topic="t", time="ts", time_unit=unit, fields={"due": "time"})
    decoded = decode(events, spec.fields, time_unit=unit)
    return misread_columns(decoded.table, spec) | dict(decoded.dead)


@pytest.mark.parametrize("declared", PER_SECOND)
@pytest.mark.parametrize("meant", PER_SECOND)
def test_times_in_any_other_unit_are_named_with_theirs(declared, meant):
    found = complaints([{"ts": SECONDS * PER_SECOND[meant]}], declared)
    assert [f'time_unit="{meant}"' in words for words in found.values()] == [True] * (declared != meant)


@pytest.mark.parametrize(
    ("unit", "number"), [("ms", 20260101), ("s", 20260101), ("ms", 202601010930), ("us", 20260101093000)]
)
def test_dates_written_as_numbers_are_named(unit, number):
    assert "dates written as numbers" in complaints([{"ts": number}], unit)["ts"]


def test_a_field_of_day_numbers_is_named_and_made_up_times_pass():
    assert "dates written as numbers" in complaints([{"ts": SECONDS * 1000, "due": 20454}])["due"]
    assert not complaints([{"ts": SECONDS * 1000, "due": due} for due in (0, 1000)])
    assert not complaints([{"ts": 20454, "due": 20454}])


@pytest.mark.parametrize(
    "text", ["2026-01-01T01:00:00+01:00[Europe/Paris]", "2026-01-01T00:00Z[UTC]", "2026-01-01t00:00:00z"]
)
def test_times_as_java_and_rfc_3339_spell_them_are_read(text):
    assert decode([{"ts": text}]).table["$time"].to_pylist() == [SECONDS * 10**6]


def test_a_zones_name_with_no_offset_is_not_taken_for_utc():
    assert decode([{"ts": "2026-01-01T00:00:00[Europe/Paris]"}]).dead
