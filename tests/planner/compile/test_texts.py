from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from f3.artifacts.graph.schema import LATEST_US
from f3.planner.compile.texts import apply_test, constant_test


@pytest.mark.parametrize("zone", ["Europe/Paris", "Australia/Sydney", "America/St_Johns"])
def test_summer_time_goes_on_after_2037(zone):
    times = [datetime(year, month, 1, 22, tzinfo=UTC) for year in (2026, 2037, 2040, 9999) for month in (1, 7, 12)]
    local = [time.astimezone(ZoneInfo(zone)) for time in times]
    micros = pa.array([*times, None]).cast(pa.int64())
    assert apply_test(micros, "hour", zone).to_pylist() == [*(time.hour for time in local), None]
    assert apply_test(micros, "weekday", zone).to_pylist() == [*(time.weekday() for time in local), None]


@pytest.mark.parametrize("zone", ["Europe/Paris", "+01:00"])
def test_the_last_time_has_an_hour(zone):
    assert constant_test(LATEST_US, "hour", zone) == 0
