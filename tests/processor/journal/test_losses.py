"""How far back windows are null when a topic has lost events."""

from datetime import UTC, datetime

import pytest

import f3
from f3.planner.compile.history import FOR_EVER_US
from f3.processor.journal.records import Identity, write_record
from f3.processor.journal.sequencer import Sequencer
from tests.support.engines import feature_set_of
from tests.support.journals import SECOND, Journal
from tests.support.reference import Event

HOUR, NOW = 3600 * SECOND, 1_800_000_000 * SECOND
NO_GAP = None


def journal_of(*partitions, since=None):
    """Times are in hours before now."""
    since = since and datetime.fromtimestamp((NOW - since * HOUR) / SECOND, UTC)
    source = f3.Source("a", time="ts", since=since, fields={"user": str})
    feature_set = feature_set_of(f3.Model("m", [f3.Feature("n", source.by("user").window("7d").count())], on=source))
    return Journal(
        feature_set, {"a": [[Event("a", int(NOW - h * HOUR), {"user": "u"}) for h in own] for own in partitions]}
    )


def gap_of(journal):
    sequencer = Sequencer()
    list(sequencer.read(enumerate(journal.records)))
    until_us = sequencer.gaps["a"].trimmed_until_us
    return "open" if until_us == FOR_EVER_US else (NOW - until_us) / HOUR if until_us > 0 else NO_GAP


def hours(first, step=1):
    return [first - step * number for number in range(int(first / step))]


@pytest.mark.parametrize(
    ("partitions", "lost", "since", "expected"),
    [
        pytest.param([hours(100), hours(100)], {0: 10, 1: 20}, None, 80, id="the later partition decides"),
        pytest.param([hours(100), hours(100)], {1: 80}, 100, 20, id="a whole partition excuses no other"),
        pytest.param([hours(100, 4), hours(98, 4)], {0: 5, 1: 5}, 82, NO_GAP, id="since allows for quiet partitions"),
        pytest.param([[300, *hours(200, 0.01)[:50], *hours(40)]], {0: 1}, None, 40, id="a late upload is first"),
        pytest.param([hours(100), hours(100)], {0: 100}, None, 0, id="one partition is deleted"),
        pytest.param([hours(3), hours(100)], {0: 3, 1: 50}, None, 50, id="retention empties a quiet partition"),
        pytest.param([hours(3), hours(3)], {0: 3, 1: 3}, None, "open", id="nothing is left"),
    ],
)
@pytest.mark.parametrize("backwards", [False, True])
def test_a_lost_start_ends_where_every_partition_is_whole(partitions, lost, since, expected, backwards):
    journal = journal_of(*partitions, since=since)
    for p in sorted(range(len(partitions)), reverse=backwards):
        journal.ingest("a", (p, 0, len(partitions[p]), True), lost={p: lost[p]} if p in lost else {})
    assert gap_of(journal) == expected


@pytest.mark.parametrize(("is_compacted", "expected"), [(True, 80), (False, NO_GAP)])
def test_offsets_that_are_missing_were_events_only_in_a_compacted_topic(is_compacted, expected):
    journal = journal_of(hours(100))
    journal.topic_ids["a"] = "id"
    journal.records.append(write_record(Identity(topic="a", id="id", partitions=1, is_compacted=is_compacted)))
    journal.ingest("a", (0, 0, 10, False))
    journal.ingest("a", (0, 10, 100, True), skipped=10)
    assert gap_of(journal) == expected
