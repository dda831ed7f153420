"""Faults that users of other feature and stream systems have reported. Those that need Kafka are in tests/worker."""

import numpy as np
import pytest

import f3
from f3.artifacts.graph.nodes import inputs_first
from f3.planner.batches import Events
from f3.planner.compile.plan import build_plan
from f3.planner.runtime.engine import Engine
from tests.support.engines import batch_of, feature_set_of, feed, run, same_bits
from tests.support.journals import Journal, Player
from tests.support.reference import Event

HOUR, NOW, NULL = 3_600_000_000, 1_767_225_600_000_000, np.nan
FIELDS = {"user": str, "item": str, "number": int, "x": float, "y": float}
s = f3.Source("s", time="ts", time_unit="us", id="id", fields=FIELDS)
hour = s.by("user").window("1h")


def model(*values):
    return f3.Model("m", [f3.Feature(f"f{number}", value) for number, value in enumerate(values)], on=s)


def at(time, x=None, **fields):
    return Event("s", NOW + time, {"user": "u", "x": x} | fields)


def rows(values, events, **options):
    return np.concatenate(list(run(model(*values), events, **options).values()))


def test_two_fields_under_two_windows_each_equal_their_value_alone():
    values = [s.by("user").window(width).sum(field) for width in ("6h", "12h") for field in (s.x, s.y)]
    events = [at(hours * HOUR, 1, y=10) for hours in range(20)]
    together = rows(values, events)
    assert together[-1].tolist() == [6, 60, 12, 120]
    assert together.tolist() == np.hstack([rows([value], events) for value in values]).tolist()


def test_aggregates_skip_nulls_and_only_a_sum_of_nothing_is_zero():
    events = [at(0, 4), at(1), at(2, -2), at(2 * HOUR), at(2 * HOUR + 1)]
    found = rows([hour.sum(s.x), hour.min(s.x), hour.mean(s.x)], events)
    np.testing.assert_equal(found[[2, 4]], [[2, -2, 1], [0, NULL, NULL]])


def test_a_feature_that_divides_by_zero_leaves_the_other_99_right():
    found = rows([hour.sum(s.x) / (divisor - 50) for divisor in range(100)], [at(0, 3), at(1, 3)])
    np.testing.assert_allclose(found[1], [6 / (n - 50) if n != 50 else NULL for n in range(100)], rtol=1e-7)


def test_editing_an_owner_or_a_description_changes_no_node_and_needs_no_warm_up():
    before, after = f3.Feature("f", hour.sum(s.x)), f3.Feature("f", hour.sum(s.x), owner="new", description="words")
    ids = [[node.id for node in inputs_first(feature.compile().graph)] for feature in (before, after)]
    old, new = (build_plan(feature_set_of(f3.Model("m", [feature], on=s))) for feature in (before, after))
    assert ids[0] == ids[1]
    assert not old.lacks(new)
    engine, events = Engine(old), [at(0, 1), at(1, 2)]
    feed(engine, events, 0, 1)
    engine.adopt(new, {})
    assert feed(engine, events, 1, 2)["m"][1].tolist() == [[3]]


def test_a_window_holds_its_end_and_not_its_start_unless_it_is_closed_left():
    left = s.by("user").window("1h", closed="left")
    events = [at(-HOUR - 1, 1), at(-HOUR, 10), at(-HOUR + 1, 100), at(0, 1000)]
    assert rows([hour.count(), hour.sum(s.x), left.count(), left.sum(s.x)], events)[3].tolist() == [2, 1100, 2, 110]


@pytest.mark.parametrize("first", ["r", "s", "t"])
def test_two_sources_with_events_in_one_millisecond_give_the_same_vectors_whichever_is_read_first(first):
    others = [f3.Source(topic, time="ts", fields={"user": str}) for topic in "rt"]
    feature_set = feature_set_of(model(*(other.by("user").window("1h").count() for other in others)))
    journal = Journal(feature_set, {topic: [[Event(topic, NOW, {"user": "u"}, "id")]] for topic in "rst"})
    for topic in sorted("rst", key=lambda topic: topic != first):
        journal.ingest(topic, (0, 0, 1, True))
    [(_, values)] = Player().read(enumerate(journal.records)).vectors
    assert values.tolist() == [1, 0]


def test_times_from_1970_and_2099_expire_nothing():
    times = [NOW, 0, 4_070_908_800_000_000, NOW + 1]
    journal = Journal(
        feature_set_of(model(hour.count())), {"s": [[Event("s", t, {"user": "u"}, str(t)) for t in times]]}
    )
    player = Player()
    for offset in range(4):
        journal.ingest("s", (0, offset, offset + 1, True))
    for record in enumerate(journal.records):
        player.read([record])
    assert len(player.vectors) + len(player.late) == 4
    assert dict(player.vectors)[str(NOW + 1)].tolist() == [2]


def test_last_is_the_value_with_the_greatest_time_not_the_last_to_come():
    assert rows([hour.last(s.x), hour.first(s.x)], [at(3, 30), at(2, 20), at(1, 10), at(4)])[3].tolist() == [30, 10]


def test_a_late_event_gives_the_same_vectors_in_batches_of_any_size():
    events = [at(number * 10**7, number) for number in range(50)]
    events.insert(40, at(15 * 10**7 + 1, 1000))
    found = [run(model(hour.sum(s.x), hour.max(s.x)), events, size, expire=True) for size in (1, 7, 1000)]
    assert same_bits(found[0], found[1])
    assert same_bits(found[0], found[2])
    assert [found[0][index].tolist() for index in (39, 40, 41)] == [[[780, 39]], [[1120, 1000]], [[1820, 1000]]]


def test_a_window_that_has_emptied_leaves_no_trace():
    events = [at(0, 1e18), at(1, 0.1), at(2 * HOUR), at(2 * HOUR + 1, 5)]
    np.testing.assert_equal(rows([hour.mean(s.x), hour.sum(s.x)], events)[2:], [[NULL, 0], [5, 5]])


@pytest.mark.parametrize(("values", "variance"), [([0.1] * 1000, 0), ([1e9, 1e9 + 1, 1e9 + 2], 1)])
def test_variance_is_right_where_the_textbook_formula_is_not(values, variance):
    assert rows([hour.var(s.x)], [at(time, x) for time, x in enumerate(values)])[-1].tolist() == [variance]


def test_an_idle_key_is_freed_and_counts_from_the_start_again():
    engine, events = Engine(build_plan(feature_set_of(model(hour.count())))), [at(0), at(1), at(9 * HOUR)]
    feed(engine, events, 0, 2)
    engine.expire(NOW + 9 * HOUR)
    assert [(store.log.live_keys, store.log.live_rows) for store in engine.stores.values()] == [(0, 0)]
    assert feed(engine, events, 2, 3)["m"][2].tolist() == [[1]]


def test_keys_that_join_or_round_to_the_same_are_different():
    events = [at(0, user="ab", item="c", number=2**53), at(1, user="a", item="bc", number=2**53 + 1)]
    counts = [s.by("user", "item").window("1h").count(), s.by("number").window("1h").count()]
    assert rows(counts, events).tolist() == [[1, 1], [1, 1]]


def test_a_million_events_on_one_key_are_counted_exactly():
    feature_set, size = feature_set_of(model(hour.count())), 1_000_000
    one = batch_of(feature_set.sources, [at(0)], 0, 1)["s"]
    table = one.table.take(np.zeros(size, int))
    table = table.set_column(table.schema.get_field_index("$time"), "$time", [NOW + np.arange(size)])
    found = [vectors.values for vectors in Engine(build_plan(feature_set)).run({"s": Events(table, np.arange(size))})]
    assert (np.concatenate(found)[:, 0] == np.arange(1, size + 1)).all()
