import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import f3
from benchmarks import ads as workload
from f3.artifacts.dsl.loading import compile_all
from f3.artifacts.dsl.local import local_feature_set
from f3.processor.offline import history
from f3.processor.offline.readers import frames
from f3.processor.task.replay import run_tables

ads = f3.Source("ads", time="ts", id="id", fields={"user": str, "price": float, "unused": int})
spend = f3.Feature("spend", ads.by("user").window("10ms").sum(ads.price))
model = f3.Model("m", [spend, f3.Feature("price", ads.price)], on=ads, key="user")
EVENTS = {"id": [1, 2, 3], "ts": [5, 1, 5], "user": ["a", "a", "a"], "price": [1.0, 2.0, None]}


@pytest.mark.parametrize(
    "frame",
    [
        pa.table(EVENTS),
        pa.record_batch(EVENTS),
        pa.table(EVENTS | {"price": [Decimal("1.00"), Decimal(2), None], "user": [b"a"] * 3}),
        pd.DataFrame(EVENTS),
        pd.DataFrame(EVENTS).astype({"user": "category", "price": "Float32", "id": "uint8"}),
        pd.DataFrame(EVENTS | {"price": ["1", np.int32(2), pd.NA], "other": [object()] * 3}),
        pd.DataFrame(
            EVENTS | {"ts": pd.to_datetime([5, 1, 5], unit="ms", utc=True).tz_convert("Asia/Tokyo")}
        ).set_index("ts"),
        pl.DataFrame(EVENTS),
        pl.LazyFrame(EVENTS).cast({"user": pl.Categorical, "ts": pl.Datetime("ms")}),
    ],
)
def test_any_kind_of_frame_gives_rows_in_its_own_order(frame):
    table = f3.compute(model, frame)
    assert table.schema.types == [pa.string(), pa.string(), pa.timestamp("us", "UTC"), pa.float32(), pa.float32()]
    assert table.drop_columns("price").to_pydict() == {
        "id": ["1", "2", "3"],
        "user": ["a", "a", "a"],
        "ts": [datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=ms) for ms in (5, 1, 5)],
        "spend": [3, 2, 3],
    }
    assert table["price"].null_count == 0
    np.testing.assert_array_equal(table["price"], [1, 2, np.nan])


@pytest.mark.parametrize("empty", [pa.table(EVENTS)[:0], pd.DataFrame(EVENTS)[:0], pl.DataFrame(EVENTS)[:0]])
def test_no_events_give_no_rows_and_the_same_columns(empty):
    assert f3.compute(model, empty) == f3.compute(model, pa.table(EVENTS))[:0]


def test_the_standard_workload_matches_its_reference():
    events, names = workload.events(20_000, seed=3), {}
    exec(workload.definitions(200), names)
    values = np.column_stack(f3.compute(names["ranker"], events).columns[3:])
    reference = workload.Reference(events, 200)
    assert not any(reference.mismatches(row, values[row]) for row in range(0, len(events), 199))


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_topics_with_ties_and_duplicates_equal_a_plain_replay(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(history, "CHUNK_ROWS", rng.choice([7, 50, 1000]))
    monkeypatch.setattr(frames, "CHUNK_ROWS", 64)
    early, late = (f3.Source(topic, time="ts", fields={"user": str}) for topic in ("a", "z"))
    asks = f3.Source("m", time="ts", id="id", grace="5ms", fields={"user": str})
    levels = f3.Table("t", key="user", time="ts", fields={"level": int})
    counts = [
        f3.Feature(f"n{at}", each.by("user").window("9ms").count()) for at, each in enumerate((early, asks, late))
    ]
    model = f3.Model("m", [*counts, f3.Feature("level", levels.at(asks.user).level)], on=asks)

    def event():
        given = {"ts": rng.randrange(60), "user": rng.choice("xy"), "id": str(rng.randrange(60))}
        return given | {"level": rng.randrange(99), "$deleted": rng.random() < 0.2}

    events = {topic: [event() for _ in range(150)] for topic in "tamz"}
    log, expected = [], {}
    for now, topic, row in sorted(
        ((each["ts"], name, at) for name in "tamz" for at, each in enumerate(events[name])), key=lambda at: at[0]
    ):
        this = events[topic][row]
        if topic == "m" and any(of == "m" and e["id"] == this["id"] and now - e["ts"] <= 5 for of, e in log):
            continue
        log.append((topic, this))
        if topic == "m":
            own = {name: [e for of, e in log if of == name and e["user"] == this["user"]] for name in "tamz"}
            level = own["t"][-1]["level"] if own["t"] and not own["t"][-1]["$deleted"] else np.nan
            expected[row] = [*(sum(e["ts"] > now - 9 for e in own[name]) for name in "amz"), level]

    table = f3.compute(model, {topic: pa.Table.from_pylist(rows) for topic, rows in events.items()})
    assert table["id"].to_pylist() == [events["m"][row]["id"] for row in sorted(expected)]
    np.testing.assert_array_equal(np.column_stack(table.columns[2:]), [expected[row] for row in sorted(expected)])


@pytest.mark.parametrize("to_frame", [pa.Table.from_pylist, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("times", [(1, 2, 3), (3, 2, 1)])
def test_each_item_of_a_list_gets_a_row_with_what_the_model_carries(to_frame, times):
    asks = f3.Source("asks", time="ts", fields={"user": {"id": int}, "ads": [{"id": int, "bid": float}]})
    model = f3.Model(
        "m", [f3.Feature("bid", asks.ads.bid)], on=asks, each=asks.ads, key=asks.user.id, carry=[asks.ads.id]
    )
    lists = [[{"id": 2**53 + 1, "bid": 1.0}, {"id": 5, "bid": 2.0}], [], [{"id": 6, "bid": 3.0}]]
    events = [{"ts": ts, "user": {"id": at}, "ads": lists[at]} for at, ts in enumerate(times)]
    assert f3.compute(model, to_frame(events)).drop_columns("ts").to_pydict() == {
        "user.id": [0, 0, 2],
        "ads[].id": [2**53 + 1, 5, 6],
        "bid": [1, 2, 3],
    }


def test_a_carried_field_gives_way_to_a_feature_of_its_name():
    carrying = f3.Model("m", [f3.Feature("price", ads.price * 2)], on=ads, carry=["price"])
    assert f3.compute(carrying, pa.table(EVENTS)).column_names == ["id", "ts", "event.price", "price"]


@pytest.mark.parametrize("listed", [None, ["spend"]])
def test_features_that_a_model_does_not_hold_are_passed_in(listed):
    bare = f3.Model("m", listed, on=ads)
    assert f3.compute(bare, pa.table(EVENTS), features=[spend])["spend"].to_pylist() == [3, 2, 3]
    with pytest.raises(f3.F3Error, match="feature"):
        f3.compute(bare, pa.table(EVENTS))


def test_bad_values_and_times_are_reported_with_their_rows():
    events = EVENTS | {"price": ["1", "2", "two"], "ts": ["1970-01-01", "2999-01-01", "1970-01-01"]}
    with pytest.warns(UserWarning) as warned:
        assert f3.compute(model, pa.table(events))["spend"].to_pylist() == [1, 1]
    assert "row 1: ahead of the clock" in str(warned[0].message)
    assert "row 2: 'two'" in str(warned[1].message)


def test_a_pandas_period_stands_for_its_start():
    frame = pd.DataFrame(EVENTS | {"ts": pd.period_range("2025-01-01", periods=3, freq="h")})
    assert f3.compute(model, frame)["ts"][1].as_py() == datetime(2025, 1, 1, 1, tzinfo=UTC)


def test_epoch_seconds_taken_for_milliseconds_are_refused():
    with pytest.raises(f3.F3Error, match='time_unit="s"'):
        f3.compute(model, pa.table(EVENTS | {"ts": [1_700_000_000] * 3}))
    assert len(f3.compute(model, pa.table(EVENTS | {"ts": [20 * 86_400_000 + ms for ms in range(3)]}))) == 3


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (pa.table(EVENTS).rename_columns({"price": "prize"}), "no column 'price'; did you mean 'prize'"),
        (pa.table(EVENTS).drop_columns("price")[:0], "no column 'price'"),
        (pa.table(EVENTS | {"price": ["a", None, "b"]}), "no value of 'price'.*row 0: 'a'"),
        (pa.table(EVENTS | {"ts": ["1/2/2024"] * 3}), "no row.*ISO 8601"),
        (EVENTS, "goes by topic"),
        ("events.csv", "give an Arrow table"),
    ],
)
def test_useless_input_is_refused(events, message):
    with pytest.raises(f3.F3Error, match=message):
        f3.compute(model, events)


def test_decoded_tables_run_through_every_model_of_a_lineup():
    dear = f3.Model("dear", [spend], on=ads, where=ads.price > 1)
    feature_set, _ = local_feature_set(compile_all([model, dear]))
    columns = {
        "$time": [2, 1, 3],
        "$id": ["x", "y", "x"],
        "price": [1.0, 2.0, 4.0],
        "unused": [0] * 3,
        "user": ["a"] * 3,
    }
    assert {
        vectors.layout.model: (vectors.events["$row"].to_pylist(), vectors.values[:, 0].tolist())
        for vectors in run_tables(feature_set, {"ads": pa.table(columns)})
    } == {"m": ([1, 0], [2, 3]), "dear": ([1], [2])}


def test_a_table_with_no_time_needs_a_column_for_its_records_timestamps():
    asks = f3.Source("asks", time="ts", fields={"user": str})
    ages = f3.Table("ages", key="user", fields={"age": int})
    aged = f3.Model("aged", [f3.Feature("age", ages.at(asks.user).age)], on=asks)
    events, rows = pa.table({"ts": [1, 5], "user": ["u", "u"]}), {"user": ["u", "u"], "age": [30, 31]}
    with pytest.raises(f3.F3Error, match=r"add a column '\$timestamp'"):
        f3.compute(aged, {"asks": events, "ages": pa.table(rows)})
    stamped = pa.table(rows | {"$timestamp": [0, 5]})
    assert f3.compute(aged, {"asks": events, "ages": stamped})["age"].to_pylist() == [30, 31]
