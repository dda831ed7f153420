import json
import time
from datetime import date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import f3
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.codecs.decoder import Decoder
from f3.processor.kafka import clients
from f3.processor.kafka.reading import read_all
from f3.processor.kafka.topics import partition_count
from f3.processor.offline import sorting
from f3.processor.offline.history import SortedEvents
from f3.processor.offline.sending import Sender
from tests.support.datasets import dataset

FIELDS = {"code": "str", "n": "int", "x": "float", "ok": "bool", "day": "time", "user.id": "str", "ads[].id": "int"}
SPEC = SourceSpec(topic="t", time="ts", id="id", fields=FIELDS)
CSV = (
    "ts,id,code,n,x,ok,day,user.id,ads\n"
    '2024-01-01 00:00:00.000001+00:00,007,1.50,9007199254740993,0.1,TRUE,2024-01-02,1e3,"[{""id"": 1}]"\n'
    "1704067200001,7,NA,3.0,NaN,0,,,\n"
    "never,8,,,,,,,\n"
    "1704067200002,9,true,x,1e400,maybe,5,é,oops\n"
)
JSONL = (
    '{"ts": 1, "id": 7, "code": "007", "n": 3.0, "x": NaN, "ok": 1, "day": 5, "user": {"id": 1}, "ads": [{"id": 1}]}\n'
    "torn\n"
    '{"ts": 2, "id": "e", "code": 1.5, "user.id": "flat"}\n'
)
PARQUET = pa.table(
    {
        "ts": pa.array([-1, 1_704_067_200_000_001_999], pa.timestamp("ns", "Asia/Tokyo")),
        "id": pa.array([2**64 - 1, 7], pa.uint64()),
        "code": [b"007", b"\xff"],
        "n": [Decimal("3.00"), Decimal("3.50")],
        "x": pa.array([0.1, float("inf")], pa.float32()),
        "ok": [True, None],
        "day": [date(2024, 1, 2), None],
        "user": pa.array([[("id", "u")], None], pa.map_(pa.string(), pa.string())),
        "ads": [[{"id": 2**53 + 1, "at": datetime(2024, 1, 1)}, None], None],
    }
)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_worker_decodes_from_a_sent_file_what_backfill_reads_from_it(name, settings, new_topic, tmp_path):
    (tmp_path / "a.csv").write_text(CSV, encoding="utf-8")
    (tmp_path / "a.jsonl").write_text(JSONL)
    pq.write_table(PARQUET, tmp_path / "a.parquet")
    topic, history = new_topic(), SortedEvents(SPEC)
    Sender(settings, topic, 1, None).send_files([tmp_path / name])
    history.add_files([tmp_path / name])
    [read] = history.in_time_order()
    assert len(read) >= 2
    assert Decoder(SPEC).decode(list(read_all(settings, topic)), 2**62).table == read.drop_columns("$row")


def test_messages_are_keyed_and_paced_as_asked(settings, new_topic, tmp_path):
    (tmp_path / "a.csv").write_text("n,user.id\n" + "".join(f"{n},00{n % 3}\n" for n in range(30)) + "30,\n")
    topic, started = new_topic(), time.monotonic()
    warnings = Sender(settings, topic, 1, 100).send_files([tmp_path / "a.csv"], "user.id")
    assert time.monotonic() - started >= 0.3
    assert [(json.loads(message.value())["n"], message.key()) for message in read_all(settings, topic)] == [
        *((str(n), b"00%d" % (n % 3)) for n in range(30)),
        ("30", None),
    ]
    assert "went without a key (row 32" in warnings[0]


def test_a_wrong_key_or_header_creates_nothing_and_a_refused_message_is_an_error(cli, settings, tmp_path):
    topic = f"{settings.namespace}-sent"
    (tmp_path / "a.csv").write_text("ts,user\n1,x\n")
    assert "did you mean 'user'" in cli.run("send", "a.csv", "--topic", topic, "--key", "usr", code=1).stderr
    (tmp_path / "titled.csv").write_text("Export,\n")
    assert "line of column names" in cli.run("send", "titled.csv", "--topic", topic, code=1).stderr
    assert partition_count(clients.admin(settings), settings, topic) == 0
    (tmp_path / "a.jsonl").write_text(json.dumps({"user": np.random.default_rng(1).bytes(1_500_000).hex()}))
    assert "too large" in cli.run("send", "a.jsonl", "--topic", topic, code=1).stderr


def test_a_real_click_log_is_served_as_duckdb_computes_it(cli, settings, tmp_path):
    log, topic = dataset("obd/bts_all.csv.gz"), f"{settings.namespace}-clicks"
    (tmp_path / "features.py").write_text(
        "import f3\n"
        f'log = f3.Source("{topic}", time="timestamp", fields={{"item_id": int, "click": int}})\n'
        'day = log.by("item_id").window("1d")\n'
        "shown, clicks = day.count(), day.count(where=log.click == 1)\n"
        'features = [f3.Feature("shown", shown), f3.Feature("clicks", clicks), f3.Feature("ctr", clicks / shown)]\n'
        'f3.Model("items", features, on=log, key="item_id")\n'
    )
    expected = duckdb.execute(
        """
        with log as (select item_id, epoch_us(timestamp) as t, click from read_csv(?))
        select item_id, t, count(*) over day, sum(click) over day, avg(click) over day from log
        window day as (partition by item_id order by t range between 86399999999 preceding and current row)
        order by 1, 2
        """,
        [str(log)],
    ).fetchall()
    sent = cli.run("send", log, "--topic", topic, "--key", "position", "--partitions", 3, "--json")
    assert json.loads(sent.stdout) == {"topic": topic, "sent": 10_000, "warnings": []}
    assert partition_count(clients.admin(settings), settings, topic) == 3
    cli.run("publish", "features.py")
    worker, served = cli.start("worker"), []
    with f3.Reader("items", settings=settings) as reader:

        def has_all():
            batch = reader.read()
            served.extend(zip(map(int, batch.keys), batch.times.tolist(), *batch.values.T.tolist(), strict=True))
            return len(served) >= len(expected)

        worker.wait_until(has_all)
    served.sort()
    assert [row[:4] for row in served] == [row[:4] for row in expected]
    np.testing.assert_allclose([row[4] for row in served], [row[4] for row in expected], rtol=1e-6)


def test_a_spreadsheets_file_is_sent_by_the_topics_declaration(cli, settings, tmp_path):
    topic = f"{settings.namespace}-sent"
    (tmp_path / "a.csv").write_text("Sales\nTS;Price;Code\n14.03.2025 9:00;1.234,5;1,5\nTotal;1.234,5;\n")
    assert "first publish a feature" in cli.run("send", "a.csv", "--topic", topic, code=1).stderr
    (tmp_path / "features.py").write_text(
        "import f3\n"
        f'sales = f3.Source("{topic}", time="ts", fields={{"price": float, "code": str, "tip": float}})\n'
        'f3.Feature("price", sales.price)\n'
    )
    cli.run("publish", "features.py")
    (tmp_path / "b.csv").write_text("ts,price_\n1,2\n")
    assert "spelt differently" in cli.run("send", "b.csv", "--topic", topic, code=1).stderr
    warnings = cli.run("send", "a.csv", "--topic", topic, "--key", "Code").stderr
    assert "no column 'tip'" in warnings
    assert "dead letters (row 4" in warnings
    sent, _total = read_all(settings, topic)
    assert sent.key() == b"1,5"
    assert json.loads(sent.value()) == {"ts": "2025-03-14T09:00", "price": "1234.5", "code": "1,5"}


def test_declared_topics_are_sent_in_time_order_and_a_table_needs_no_time(cli, settings, tmp_path, monkeypatch):
    events, ages = f"{settings.namespace}-events", f"{settings.namespace}-ages"
    (tmp_path / "features.py").write_text(
        "import f3\n"
        f'events = f3.Source("{events}", time="ts", fields={{"user": str}})\n'
        f'ages = f3.Table("{ages}", key="user", fields={{"age": int}})\n'
        'f3.Feature("age", ages.at(events.user).age)\n'
    )
    (tmp_path / "ages.csv").write_text("user,age\nu,30\nu,31\n")
    Sender(settings, ages, 1, None).send_files([tmp_path / "ages.csv"])
    cli.run("publish", "features.py")  # Its trial reads those rows.
    (tmp_path / "old.csv").write_text("user,age,$timestamp\nu,32,\nu,29,5\nu,28,4\n")
    assert Sender(settings, ages, 1, None).send_files([tmp_path / "ages.csv", tmp_path / "old.csv"]) == []
    spec = SourceSpec(topic=ages, time="$timestamp", key="user", fields={"user": "str", "age": "int"})
    messages = read_all(settings, ages)[2:]
    rows = Decoder(spec).decode(messages, 2**62).table
    assert rows["age"].to_pylist() == [28, 29, 30, 31, 32]
    assert rows["$time"].to_pylist() == [4000, 5000, *(message.timestamp()[1] * 1000 for message in messages[2:])]

    times = np.random.default_rng(1).integers(0, 50, 300).tolist()
    rows = [{"ts": time, "user": str(number)} for number, time in enumerate(times)]
    pq.write_table(pa.Table.from_pylist(rows[:200]), tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, [{"user": "untimed"}, *rows[200:]])))
    monkeypatch.setattr(sorting, "RUN_BYTES", 1_000)
    [warning] = Sender(settings, events, 1, None).send_files([tmp_path / "a.parquet", tmp_path / "b.jsonl"], "user")
    assert "1 of 101 rows will be dead letters (row 1: no usable time" in warning
    cli.run("send", "a.parquet", "--topic", events, "--keep-order")
    messages = read_all(settings, events)
    expected = [*sorted(rows, key=lambda row: row["ts"]), {"user": "untimed"}, *rows[:200]]
    assert [json.loads(message.value()) for message in messages] == expected
    assert [message.key().decode() for message in messages[:301]] == [row["user"] for row in expected[:301]]
