import random
from zlib import crc32

import numpy as np
import orjson
import pytest

import f3
from f3.artifacts.graph.schema import ID
from f3.processor.journal.blocks import write_blocks
from f3.processor.task.replay import run_tables
from tests.support.engines import feature_set_of, table_of
from tests.support.journals import Journal, Player, in_reads, partitioned
from tests.support.random_features import aggregates, expressions, named, random_events, sources, windows

orders, visits, people = sources()
FEATURES = named(expressions(orders, visits, people))
for name in ("plain", "hopping", "global"):
    FEATURES += named(aggregates(windows(orders)[name], orders), f"{name}_")
FEATURE_SET = feature_set_of(f3.Model("m", FEATURES, on=orders))
KEYINGS = {
    "by user": lambda event: crc32(str(event.fields.get("user")).encode()),
    "by shop": lambda event: event.fields.get("shop") or 0,
    "by chance": lambda event: crc32(str(event.time).encode()),
    "by the hour": lambda event: event.time // 3_600_000_000,
}


def bits(vectors):
    return [(id, values.tobytes()) for id, values in vectors]


def counts_of(draw):
    return {topic: draw.choice([1, 2, 5, 12]) for topic in FEATURE_SET.sources}


def assert_equals_backfill(journal, events, draw):
    tables = {
        topic: table_of(spec, [e for e in events if e.topic == topic]) for topic, spec in FEATURE_SET.sources.items()
    }
    offline = [
        pair for v in run_tables(FEATURE_SET, tables) for pair in zip(v.events[ID].to_pylist(), v.values, strict=True)
    ]
    player = Player()
    for records in in_reads(journal.records, draw):
        player.read(records)
    assert bits(player.vectors) == bits(offline)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("keying", KEYINGS)
def test_streaming_equals_backfill_however_the_topics_are_partitioned_and_keyed(seed, keying):
    draw, events = random.Random(f"{seed}{keying}"), random_events(seed, 800, late=0, ties=False)
    journal = Journal(FEATURE_SET, partitioned(events, counts_of(draw), KEYINGS[keying]))
    journal.ingest_at_random(draw, zombies=True)
    assert_equals_backfill(journal, events, draw)


def test_ties_within_a_partition_and_between_topics_go_as_in_backfill():
    draw, events = random.Random(1), random_events(1, 800, late=0)
    journal = Journal(FEATURE_SET, partitioned(events, dict.fromkeys(FEATURE_SET.sources, 1), lambda _: 0))
    journal.ingest_at_random(draw)
    assert_equals_backfill(journal, events, draw)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("served_before", [0, 300], ids=["from the start", "after a long stop"])
def test_a_backlog_that_is_read_one_partition_after_another_equals_backfill(seed, served_before):
    draw, events = random.Random(seed), random_events(seed, 800, late=0, ties=False)
    counts, home = counts_of(draw), KEYINGS["by chance"]
    journal = Journal(FEATURE_SET, partitioned(events[:served_before], counts, home))
    if served_before:
        journal.ingest_at_random(draw)
    journal.partitions = partitioned(events, counts, home)
    for (topic, p), start in draw.sample(list(journal.written.items()), len(journal.written)):
        journal.clock_us += 10**9
        journal.ingest(topic, (p, start, len(journal.partitions[topic][p]), True))
    journal.fall_quiet()
    assert_equals_backfill(journal, events, draw)


def eventful_journal(seed):
    """Late events, duplicates, broken messages, zombies, a load, and plans that need history."""
    draw, events = random.Random(seed), random_events(seed, 1000)
    for index in draw.sample(range(900), 25):
        events[index].time -= draw.choice([0, 40 * 60_000_000])
        events.insert(index + draw.randrange(5), events[index])
    partitions = partitioned(events[100:], counts_of(draw), KEYINGS["by chance"])
    partitions["orders"][0][5:5] = [None, None]
    journal = Journal(FEATURE_SET, partitions)
    earlier = sorted((event for event in events[:100] if event.topic == "orders"), key=lambda event: event.time)
    for turn in range(4):
        journal.ingest_at_random(draw, live=True, zombies=True, most=12, records=15)
        chosen = [f for f in FEATURES if f.name in ("cell", "other_source") or draw.random() < 0.15]
        loads = journal.served.activation.loads
        if turn == 1:
            loads = (journal.load(FEATURE_SET.sources["orders"], earlier[:20], earlier[19].time + 1),)
        journal.activate(feature_set_of(f3.Model("m", chosen, on=orders)), loads=loads)
    journal.ingest_at_random(draw, live=True, zombies=True)
    return journal


@pytest.mark.parametrize("seed", range(4))
def test_given_the_journal_no_batch_size_or_restart_changes_a_value(seed, tmp_path):
    draw, journal = random.Random(seed), eventful_journal(seed)
    whole = Player().read(enumerate(journal.records))
    player, path = Player(), tmp_path / "snapshot"
    for records in in_reads(journal.records, draw):
        player.read(records)
        if draw.random() < 0.4:
            path.write_bytes(b"".join(write_blocks(player.blocks())))
            before, player = player, Player.from_snapshot(path)
            player.micro_batches, player.vectors, player.dead = before.micro_batches, before.vectors, before.dead
    assert len(whole.vectors) > 100
    assert bits(player.vectors) == bits(whole.vectors)
    assert player.dead == whole.dead


@pytest.mark.parametrize("seed", range(4))
def test_each_trigger_that_is_no_duplicate_yields_one_vector_or_dead_letter(seed):
    journal = eventful_journal(seed)
    player = Player().read(enumerate(journal.records))
    late = [orjson.loads(one.value)["id"] for one in player.late if one.headers["f3.topic"] == "orders"]
    sent = {event.id for partition in journal.partitions["orders"] for event in partition if event}
    assert sorted(id for id, _ in player.vectors) == sorted(sent)
    assert late and sent.issuperset(late)
    assert [one.headers["f3.offset"] for one in player.dead] == ["5", "6"]


def test_a_plan_that_warmed_from_history_gives_the_values_that_it_would_have_had_all_along():
    draw, events = random.Random(2), random_events(2, 800, late=0, ties=False)
    partitions = partitioned(events, counts_of(draw), KEYINGS["by user"])
    small = feature_set_of(f3.Model("m", [f for f in FEATURES if f.name in ("cell", "other_source")], on=orders))
    changing, steady = Journal(small, partitions), Journal(FEATURE_SET, partitions)
    changing.ingest_at_random(draw, records=40)
    changing.activate(FEATURE_SET)
    for journal in (changing, steady):
        journal.ingest_at_random(draw)
    found, expected = (dict(Player().read(enumerate(one.records)).vectors) for one in (changing, steady))
    widths = np.array([len(values) for values in found.values()])
    assert 0 < np.count_nonzero(widths == 2) < len(widths)
    assert all(values.tobytes() == expected[id].tobytes() for id, values in found.items() if len(values) > 2)
