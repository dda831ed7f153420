import json
import random
import signal
import sys
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import ads as workload
from f3.artifacts.dsl.loading import load
from f3.artifacts.errors import F3Error
from f3.cli.progress import progress_bars
from f3.processor.offline import history, sorting
from f3.processor.offline.backfill import Listener, backfill
from f3.processor.offline.job import local_job
from f3.processor.offline.writers import output

DEFINITIONS = """
import f3
ads = f3.Source("ads", time="ts", id="id", fields={"user": str, "price": float, "kind": str})
levels = f3.Table("levels", key="user", time="ts", fields={"level": int})
spend = f3.Feature("spend", ads.by("user").window("10ms").sum(ads.price))
f3.Model("plain", [spend, f3.Feature("price_now", ads.price)], on=ads, key="user")
f3.Model("picky", [spend, f3.Feature("level", levels.at(ads.user).level)], on=ads, where=ads.kind == "view")
f3.Feature("broken", ads.nothing)
f3.Model("spoilt", ["broken"], on=ads)
"""
EVENTS = "id,ts,user,price\na,2,007,0.1\nb,1,007,2\na,3,007,4\nc,4,=1+1,\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "features.py").write_text(DEFINITIONS)
    (tmp_path / "events.csv").write_text(EVENTS)


@pytest.fixture
def run(tmp_path):
    def write(model, events, name="out.parquet", labels=None, renames=None, definitions="features.py"):
        job = local_job(load([tmp_path / definitions]), model)
        files = job.files_by_topic(events, job.remembered_topics() if labels else job.feature_set.sources)
        watcher = Listener(lambda *_: lambda _: None, pytest.fail)
        backfill(job, files, tmp_path / name, watcher, labels and tmp_path / labels, renames or {})
        return pq.read_table(tmp_path / name) if name.endswith(".parquet") else (tmp_path / name).read_text()

    return write


def test_csv_output_has_empty_nulls_and_no_live_formula(run):
    assert run("plain", ["events.csv"], "out.csv").splitlines() == [
        '"id","user","ts","spend","price_now"',
        '"a","007",1970-01-01 00:00:00.002000Z,2.1,0.1',
        '"b","007",1970-01-01 00:00:00.001000Z,2,2',
        '"c","\'=1+1",1970-01-01 00:00:00.004000Z,0,',
    ]


def test_json_lines_output_has_one_object_a_vector(run):
    rows = list(map(json.loads, run("plain", ["ads=events.csv"], "out.jsonl").splitlines()))
    assert [row["spend"] for row in rows] == [2.1, 2, 0]
    assert rows[2] == {
        "id": "c",
        "user": "=1+1",
        "ts": "1970-01-01T00:00:00.004000+00:00",
        "spend": 0,
        "price_now": None,
    }


def test_a_shuffled_file_too_large_for_memory_gives_the_same_rows_in_its_own_order(run, tmp_path, monkeypatch):
    events = workload.events(6_000, seed=2)
    workload.write(tmp_path / "ads", events, 100)
    in_order = run(None, ["ads/events.jsonl"], definitions="ads/features.py")
    reference = workload.Reference(events, 100)
    values = np.column_stack(in_order.columns[3:])
    assert not any(reference.mismatches(row, values[row]) for row in range(0, len(events), 101))

    shuffle = np.random.default_rng(1).permutation(len(events))
    (tmp_path / "parts").mkdir()
    for number, part in enumerate(np.split(shuffle, 6)):
        pq.write_table(events.take(part), tmp_path / "parts" / f"{number}.parquet")
    monkeypatch.setattr(sorting, "RUN_BYTES", 100_000)
    shuffled = run(None, ["parts"], definitions="ads/features.py")
    assert shuffled["event_id"] == events["event_id"].take(shuffle)
    np.testing.assert_allclose(np.column_stack(shuffled.columns[3:]), values[shuffle], rtol=1e-6)


@pytest.mark.parametrize(("seed", "suffix"), [(0, "csv"), (1, "jsonl"), (2, "parquet")])
def test_a_labelled_row_that_is_no_trigger_sees_events_strictly_before_it_and_table_rows_up_to_it(
    run, tmp_path, monkeypatch, seed, suffix
):
    monkeypatch.setattr(history, "CHUNK_ROWS", 16)
    rng = random.Random(seed)

    def rows(**more):
        return [
            {"ts": rng.randrange(50), "user": rng.choice(["007", "7"])}
            | {name: make(at) for name, make in more.items()}
            for at in range(120)
        ]

    events = rows(id=str, price=lambda _: rng.randrange(9), kind=lambda _: "click")
    levels, labels = rows(level=int), rows(label=lambda at: at % 2, weight=lambda at: at / 4, code=lambda at: f"0{at}")
    pq.write_table(pa.Table.from_pylist(events), "ads.parquet")
    pq.write_table(pa.Table.from_pylist(levels), "levels.parquet")
    frame = pd.DataFrame(labels).rename(columns={"ts": "when", "user": "who"})
    frame.to_csv("labels.csv", index=False)
    frame.to_json("labels.jsonl", orient="records", lines=True)
    frame.to_parquet("labels.parquet")

    sources = ["ads=ads.parquet", "levels=levels.parquet"]
    table = run("picky", sources, labels=f"labels.{suffix}", renames={"ts": "when", "user": "who"})
    assert table.column_names == ["when", "who", "label", "weight", "code", "spend", "level"]
    for label, row in zip(labels, table.to_pylist(), strict=True):

        def before(others, label=label):
            end = label["ts"] + (others is levels)
            earlier = (other for other in others if other["user"] == label["user"] and other["ts"] < end)
            return sorted(earlier, key=lambda other: other["ts"])

        assert row["spend"] == sum(event["price"] for event in before(events) if event["ts"] > label["ts"] - 10)
        np.testing.assert_equal(row["level"], before(levels)[-1]["level"] if before(levels) else np.nan)
        assert [row[name] for name in ("who", "label", "weight", "code")] == list(label.values())[1:]


def test_a_labelled_row_may_be_one_candidate_or_hold_them_all(run, tmp_path):
    (tmp_path / "each.py").write_text(
        "import f3\n"
        'asks = f3.Source("asks", time="ts", fields={"ads": [{"user": str, "bid": float}]})\n'
        'seen = f3.Source("ads", time="ts", fields={"user": str})\n'
        'count = seen.by("user").window("1h").count()\n'
        'f3.Model("m", [f3.Feature("n", count), f3.Feature("cost", asks.ads.bid)], on=asks, each=asks.ads)\n'
    )
    (tmp_path / "one.csv").write_text("ts,user,ads.bid\n3,007,1\n3,x,2\n")
    (tmp_path / "all.jsonl").write_text('{"ts": 3, "ads": [{"user": "007", "bid": 1}, {"user": "x", "bid": 2}]}')
    for labels in ("one.csv", "all.jsonl"):
        table = run("m", ["events.csv"], labels=labels, definitions="each.py")
        assert table.select(["n", "cost"]).to_pydict() == {"n": [2, 0], "cost": [1, 2]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, ["events.csv"]), "name the model with --model"),
        (("plane", ["events.csv"]), "did you mean 'plain'"),
        (("spoilt", ["events.csv"]), r"features.py:\d+.*no field 'nothing'"),
        (("picky", ["events.csv"]), "add --events levels=FILE"),
        (("plain", ["adds=events.csv"]), "did you mean 'ads'"),
        (("plain", ["events.csv"], "events.csv"), "also an input"),
        (("plain", ["events.csv"], "nowhere/out.csv"), "cannot write"),
        (("plain", ["events.csv"], "out.csv", "events.csv", {"user": "who"}), "no column 'who'"),
        (("plain", ["events.csv"], "out.csv", "events.csv", {"usr": "user"}), "did you mean 'user'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(run, tmp_path, arguments, message):
    with pytest.raises(F3Error, match=message):
        run(*arguments)
    assert {path.name for path in tmp_path.iterdir()} == {"features.py", "events.csv"}
    assert (tmp_path / "events.csv").read_text() == EVENTS


def test_an_interrupted_write_leaves_the_old_output(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "GROUP_VALUES", 1)
    table = pa.table({"id": range(5_000), "x": np.ones(5_000, np.float32)})

    def tables():
        yield from (table, table)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        output.write_rows(tmp_path / "events.csv", table.schema, 1, tables())
    assert {path.name for path in tmp_path.iterdir()} == {"features.py", "events.csv"}
    assert (tmp_path / "events.csv").read_text() == EVENTS


def test_the_command_removes_its_unfinished_file_when_terminated(offline_cli, tmp_path):
    workload.write(tmp_path / "ads", workload.events(50_000, seed=1), 2000)
    process = offline_cli.start("backfill", "ads/features.py", "--events", "ads/events.parquet", "-o", "out.csv")
    process.wait_until(lambda: list(tmp_path.glob(".out.csv*")))
    assert process.stop() == 128 + signal.SIGTERM
    assert not list(tmp_path.glob("*out.csv*"))


def test_a_termination_that_lands_in_a_finalizer_takes_effect_at_the_next_step(monkeypatch):
    dropped, steps = [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: dropped.append(unraisable.exc_type))
    with pytest.raises(SystemExit) as raised, progress_bars() as stage:
        advance = stage("Computing", 1)
        weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
        steps.append("before")
        advance(1)
        steps.append("after")
    assert (dropped, steps, raised.value.code) == ([SystemExit], ["before"], 128 + signal.SIGTERM)


def test_a_termination_that_a_library_turns_into_another_error_is_still_a_termination():
    with pytest.raises(SystemExit) as raised, progress_bars():
        try:
            signal.raise_signal(signal.SIGTERM)
        except SystemExit as cause:
            raise SystemError from cause
    assert raised.value.code == 128 + signal.SIGTERM


def test_the_command_reports_bad_values_and_fails_on_them_if_strict(offline_cli, tmp_path):
    (tmp_path / "events.csv").write_text(EVENTS + "d,5,x,[bold]\n")
    command = ["backfill", "features.py", "--model", "plain", "--events", "events.csv", "--output", "out.csv"]
    assert "row 6: '[bold]'" in offline_cli.run(*command, "--strict", code=1).stderr
    assert not (tmp_path / "out.csv").exists()
    result = offline_cli.run(*command, "--json")
    summary = json.loads(result.stdout)
    assert (summary["events"], summary["duplicates"], summary["rows"], summary["features"]) == (5, 1, 4, 2)
    assert summary["warnings"][0] in result.stderr


def test_a_published_version_keeps_the_features_that_it_pinned(cli, tmp_path):
    (tmp_path / "first.py").write_text(DEFINITIONS.partition('f3.Model("picky"')[0])
    (tmp_path / "second.py").write_text((tmp_path / "first.py").read_text().replace("10ms", "1ms"))
    cli.run("publish", "first.py")
    cli.run("publish", "second.py", "--accept-shift", "a shorter window")
    for model, expected in (("plain@1", [2.1, 2, 0]), ("plain", [0.1, 2, 0])):
        cli.run("backfill", "--model", model, "--events", "events.csv", "--output", "out.parquet")
        assert pq.read_table("out.parquet")["spend"].to_pylist() == pytest.approx(expected)
    assert "f3 history plain" in cli.run("backfill", "--model=plain@9", "--events=events.csv", "-oo.csv", code=1).stderr


def test_label_columns_that_a_format_cannot_hold_are_spelt_as_json_or_refused(run, tmp_path):
    (tmp_path / "labels.jsonl").write_text('{"ts": 3, "user": "007", "price": 1, "note": {}}')
    assert run("plain", ["events.csv"], labels="labels.jsonl")["note"].to_pylist() == ["{}"]
    pq.write_table(pa.table({"ts": [3], "user": ["007"], "price": [1], "blob": [b"\xff"]}), "labels.parquet")
    with pytest.raises(F3Error, match="choose another format"):
        run("plain", ["events.csv"], "out.csv", "labels.parquet")


def test_labels_from_a_spreadsheet_give_what_plain_ones_do(run, tmp_path):
    (tmp_path / "plain.csv").write_text("ts,user,price,label,note\n3,007,1200,0.5,a\n4,007,1.5,1,b\n")
    (tmp_path / "local.csv").write_text("Labels; May\nTS;User;Price;label;note\n3;007;1.200;0,5;a\n4;007;1,5;1;b\n")
    assert run("plain", ["events.csv"], labels="local.csv") == run("plain", ["events.csv"], labels="plain.csv")


def test_a_feature_may_be_named_like_the_labelled_field_that_it_reads(run, tmp_path):
    (tmp_path / "features.py").write_text(DEFINITIONS.replace("price_now", "price"))
    (tmp_path / "labels.csv").write_text("ts,user,price\n3,007,2\n")
    assert run("plain", ["events.csv"], labels="labels.csv").column_names == [
        "ts",
        "user",
        "event.price",
        "spend",
        "price",
    ]


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_label_column_of_lists_in_a_plain_file_is_not_taken_for_decimal_commas(run, tmp_path, delimiter):
    rows = ["ts|user|price|slots", '3|007|0.5|"1,2"', '4|007|1|"101,102"', "5|007|1|3"]
    (tmp_path / "labels.csv").write_text("\n".join(rows).replace("|", delimiter))
    assert run("plain", ["events.csv"], labels="labels.csv")["slots"].to_pylist() == ["1,2", "101,102", "3"]
