import random

import numpy as np
import pytest

import f3
from f3.artifacts.errors import F3Error
from f3.processor.journal.records import OFFSET, PARTITION, Activation, write_record
from f3.processor.journal.sequencer import Sequencer
from f3.processor.journal.served import pack_artifacts
from tests.processor.journal.slow_merge import merged
from tests.support.engines import feature_set_of
from tests.support.journals import SECOND, Journal, in_reads, restored
from tests.support.reference import Event

START = 1_700_000_000 * SECOND


def feature_set_with(waits):
    streams = [
        f3.Source(topic, time="ts", grace="20s", wait=wait, fields={"user": str}) for topic, wait in waits.items()
    ]
    features = [
        f3.Feature(topic, one.by("user").window("1m").count()) for topic, one in zip(waits, streams, strict=True)
    ]
    return feature_set_of(f3.Model("m", features, on=streams[0]))


def disorderly_journal(seed):
    """With ties, late and wild times, broken messages, empty partitions, and zombies' repeats."""
    draw = random.Random(seed)
    waits = {topic: draw.choice(["0s", "0s", "1s", "5s"]) for topic in "abc"[: draw.randint(1, 3)]}

    def partition(topic):
        now = START
        for _ in range(draw.choice([0, 3, 60, 150])):
            now += draw.randrange(3) * SECOND
            error = draw.choices([0, -4, -30, 10**6, -(10**6)], [80, 10, 5, 2, 2])[0] * SECOND
            yield None if draw.random() < 0.03 else Event(topic, now + error, {"user": "u"})

    partitions = {topic: [list(partition(topic)) for _ in range(draw.randint(1, 4))] for topic in waits}
    journal = Journal(
        feature_set_with(waits), partitions, live_from_us=START + draw.randrange(200) * SECOND, version=1 + seed % 2
    )
    journal.ingest_at_random(draw, live=draw.random() < 0.7, zombies=True, most=draw.choice([3, 30]))
    return journal


def rows_of(micro_batches):
    """(order, topic, partition, offset, fate), by order."""
    rows = []
    for micro_batch in micro_batches:
        for topic, events, is_dead in [
            *((*e, False) for e in micro_batch.by_topic.items()),
            *((*e, True) for e in micro_batch.dead),
        ]:
            late = np.isin(events.seq, [] if micro_batch.late is None else micro_batch.late)
            fates = ["dead" if is_dead else "late" if is_late else "vector" for is_late in late]
            origins = (events.table[name].to_pylist() for name in (PARTITION, OFFSET))
            rows += zip(events.seq.tolist(), [topic] * len(fates), *origins, fates, strict=True)
    return sorted(rows)


def sequence_of(records):
    return rows_of(Sequencer().read(enumerate(records)))


@pytest.mark.parametrize("seed", range(40))
def test_the_sequence_equals_a_slow_merge_and_has_every_message_once(seed):
    journal = disorderly_journal(seed)
    rows, counts = sequence_of(journal.records), {topic: len(own) for topic, own in journal.partitions.items()}
    expected = merged(journal.records, journal.served.sources.values(), counts)
    assert [(*origin, fate == "late") for _, *origin, fate in rows if fate != "dead"] == expected
    assert [row[0] for row in rows] == list(range(len(rows)))
    assert sorted((*origin, fate == "dead") for _, *origin, fate in rows) == [
        (topic, p, offset, event is None)
        for topic, own in journal.partitions.items()
        for p, events in enumerate(own)
        for offset, event in enumerate(events)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_no_cutting_into_reads_and_no_checkpoint_changes_the_sequence(seed):
    draw, journal = random.Random(seed), disorderly_journal(seed)
    sequencer, micro_batches = Sequencer(), []
    for records in in_reads(journal.records, draw) if seed % 4 else ([record] for record in enumerate(journal.records)):
        micro_batches += sequencer.read(records)
        sequencer = restored(sequencer)
    assert rows_of(micro_batches) == sequence_of(journal.records)
    assert not sequencer.merge.held


@pytest.mark.parametrize("seed", range(10))
def test_a_zombies_old_records_add_no_message_a_second_time(seed):
    draw, records = random.Random(seed), disorderly_journal(seed).records
    repeated = [one for at, record in enumerate(records) for one in (record, draw.choice(records[: at + 1]))]
    assert sorted(row[1:4] for row in sequence_of(repeated)) == sorted(row[1:4] for row in sequence_of(records))


def two_partitions(*times):
    partitions = {"a": [[Event("a", START + time * SECOND, {"user": "u"}) for time in own] for own in times]}
    return Journal(feature_set_with({"a": "0s"}), partitions)


def test_a_partition_holds_the_merge_until_it_is_heard_from_after_the_event():
    journal = two_partitions([1, 2], [])
    journal.ingest("a", (1, 0, 0, True))
    journal.clock_us += 1
    journal.ingest("a", (0, 0, 2, True))
    assert not sequence_of(journal.records)
    journal.ingest("a", (1, 0, 0, True))
    assert len(sequence_of(journal.records)) == 2


def test_an_old_event_among_live_ones_holds_nobody_up():
    events = [Event("a", START + second * SECOND, {"user": "u"}) for second in (1, 2, 3, -900, 4)]
    journal = Journal(feature_set_with({"a": "0s"}), {"a": [events, []]}, live_from_us=START)
    for start, end in [(0, 3), (3, 5)]:
        journal.ingest("a", (0, start, end, True), (1, 0, 0, True))
        assert len(sequence_of(journal.records)) == end


def test_the_merge_never_runs_ahead_of_a_partition_with_unread_events():
    journal = two_partitions([1, 5, 9], [2, 3, 4, 6])
    journal.ingest("a", (0, 0, 3, True), (1, 0, 2, False))
    assert [row[2:4] for row in sequence_of(journal.records)] == [(0, 0), (1, 0)]


def test_of_two_racing_activations_the_first_stands():
    journal = two_partitions([], [])
    first = journal.served
    for shard_key in ("first", "second"):
        journal.served = first
        journal.activate(first.feature_set, shard_key=shard_key)
    sequencer = Sequencer()
    assert not list(sequencer.read(enumerate(journal.records)))
    assert (sequencer.served.offset, sequencer.served.activation.shard_key) == (1, "first")


def test_a_replaced_topic_starts_again_once_and_the_old_ones_records_are_void():
    journal = two_partitions([1, 2, 3])
    journal.identify("a", "old")
    journal.ingest("a", (0, 0, 2, True))
    journal.ingest("a", (0, 0, 3, True))
    from_a_zombie = journal.records.pop()
    journal.identify("a", "new")
    journal.records.append(from_a_zombie)
    journal.ingest("a", (0, 0, 1, True))
    journal.records += [journal.records[1], journal.records[3]]  # Other workers say the same, later.
    journal.ingest("a", (0, 0, 2, True))
    journal.identify("a", "old")
    journal.ingest("a", (0, 0, 3, True))
    sequencer, micro_batches = Sequencer(), []
    for record in enumerate(journal.records):
        micro_batches += sequencer.read([record])
        sequencer = restored(sequencer)
    assert [offset for *_, offset, _ in rows_of(micro_batches)] == [0, 1, 0, 1]


def test_garbage_is_skipped_and_a_newer_format_is_refused():
    journal = two_partitions([1], [2])
    twice = Activation.model_construct(replaces=0, sources=journal.served.activation.sources, groups=(("a", "a"),))
    journal.records += [None, b"", b"hello", journal.records[0][:40], write_record(twice, pack_artifacts({}))]
    journal.ingest("a", (0, 0, 1, True), (1, 0, 1, True))
    sequencer = Sequencer()
    assert len(rows_of(sequencer.read(enumerate(journal.records)))) == 2
    assert sequencer.corrupt == 5
    with pytest.raises(F3Error, match="newer format 3; upgrade f3"):
        list(sequencer.read([(7, b"f3j\x03" + journal.records[0][4:])]))
