"""Cases of the merge and of expiry that random traffic seldom reaches."""

import numpy as np
import pytest

import f3
from f3.processor.journal import expiry
from tests.support.engines import feature_set_of
from tests.support.journals import SECOND, Journal, Player
from tests.support.reference import Event

MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND
NOW = 1_800_000_000 * SECOND
A, B = (f3.Source(topic, time="ts", id="id", grace="1m", fields={"user": str}) for topic in "ab")
COUNT = f3.Feature("count", A.by("user").window("10m").count())
COUNTING = feature_set_of(f3.Model("m", [COUNT], on=A))


def events(topic, times, name="e"):
    return [Event(topic, time, {"user": "u"}, f"{name}{number}") for number, time in enumerate(times)]


def counts(journal):
    return {id: values[0] for id, values in Player().read(enumerate(journal.records)).vectors}


def test_a_backlog_from_the_future_is_merged_by_time_and_then_holds_up_nothing():
    future = events("a", [NOW + HOUR + number for number in range(20)])
    journal = Journal(COUNTING, {"a": [[*future[::2], *events("a", [NOW], "live")], future[1::2]]})
    journal.ingest("a", (0, 0, 10, True))
    journal.ingest("a", (1, 0, 10, True))
    journal.ingest("a", (0, 10, 11, True), (1, 10, 10, True))
    assert counts(journal) == {"live0": 1} | {event.id: number for number, event in enumerate(future, 1)}


def test_an_event_from_the_future_does_not_wait_for_other_partitions_to_run_dry():
    busy = events("a", [NOW - 2, NOW - 1, NOW + SECOND, NOW + SECOND], "busy")
    journal = Journal(COUNTING, {"a": [events("a", [NOW + HOUR] * 2), busy]})
    journal.ingest("a", (0, 0, 2, True))
    journal.clock_us += 2 * SECOND
    journal.ingest("a", (1, 0, 4, True))
    assert {"e0", "e1"} <= counts(journal).keys()


def test_a_source_does_not_wait_for_one_that_only_others_read_it_beside():
    both = f3.Model("both", [COUNT, f3.Feature("own", B.by("user").window("1m").count())], on=B)
    partitions = {"a": [events("a", [NOW])], "b": [events("b", [NOW - DAY, NOW], "b")]}
    journal = Journal(feature_set_of(f3.Model("m", [COUNT], on=A), both), partitions)
    journal.ingest("b", (0, 0, 1, False))
    journal.ingest("a", (0, 0, 1, True))
    assert counts(journal) == {"e0": 1}


@pytest.mark.parametrize(
    ("pause", "most", "is_whole"), [(9 * MINUTE, 100, True), (11 * MINUTE, 100, False), (SECOND, 16, False)]
)
def test_an_empty_partition_holds_back_expiry_for_some_minutes_and_so_many_events(monkeypatch, pause, most, is_whole):
    monkeypatch.setattr(expiry, "MAX_EVENTS_HELD_BACK", most)
    times = [NOW - DAY + number * MINUTE for number in range(60)]
    journal = Journal(COUNTING, {"a": [events("a", times), events("a", [times[20] + 1], "second")]})
    for start in range(0, 60, 10):
        journal.ingest("a", (0, start, start + 10, True), (1, 0, 0, True))
    journal.clock_us += pause
    journal.ingest("a", (0, 60, 60, True), (1, 0, 0, True))
    journal.ingest("a", (0, 60, 60, True), (1, 0, 1, True))
    np.testing.assert_equal(counts(journal)["second0"], 11 if is_whole else np.nan)


def test_whether_an_old_id_is_a_duplicate_does_not_depend_on_when_the_table_of_ids_was_resized():
    sent = events("a", [NOW - DAY + number * MINUTE for number in range(300)])
    journal = Journal(COUNTING, {"a": [[*sent, sent[0], sent[0], sent[-5]]]})
    for start in range(303):
        journal.ingest("a", (0, start, start + 1, True))

    def served_with_room_for(ids):
        player = Player().read(enumerate(journal.records[:2]))
        player.state.seen["a"].expect(ids)
        for record in list(enumerate(journal.records))[2:]:
            player.read([record])
        return [id for id, _ in player.vectors]

    assert served_with_room_for(0) == served_with_room_for(10_000) == [*(event.id for event in sent), "e0"]


def test_a_record_that_lacks_a_declared_field_is_void():
    journal = Journal(COUNTING, {"a": [events("a", [NOW - 2, NOW - 1])]})
    journal.ingest("a", (0, 0, 2, True))
    stale = journal.records.pop()
    wider = f3.Source("a", time="ts", id="id", grace="1m", fields={"user": str, "x": float})
    journal.activate(feature_set_of(f3.Model("m", [f3.Feature("x", wider.x)], on=wider)))
    player = Player().read(enumerate([*journal.records, stale]))
    assert (player.vectors, player.sequencer.discontinuities) == ([], 1)
