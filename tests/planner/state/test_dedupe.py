import random

import pytest

import f3
from f3.planner.state.dedupe import SeenIds
from tests.support.engines import feature_set_of, table_of
from tests.support.reference import Event


@pytest.mark.parametrize("grace_us", [0, 1, 7])
def test_duplicates_equal_the_reference_across_eras_expiry_and_1970(grace_us):
    source = f3.Source("t", time="ts", id="id", grace=f"{grace_us}us", fields={"x": float})
    spec = feature_set_of(f3.Model("m", [f3.Feature("f", source.x)], on=source)).sources["t"]
    draw, seen, kept = random.Random(grace_us), SeenIds(spec), {}
    for now in range(-2000, 2000, 10):
        events = [Event("t", now + draw.randrange(30), id=draw.choice([None, *"abcdefg"])) for _ in range(12)]
        expected = []
        for event in events:
            times = kept.setdefault(event.id, [])
            expected.append(event.id is None or all(abs(event.time - time) > grace_us for time in times))
            if expected[-1]:
                times.append(event.time)
        assert seen.fresh(table_of(spec, events)).tolist() == expected
        seen.expire(now)
    assert len(seen) < 200
