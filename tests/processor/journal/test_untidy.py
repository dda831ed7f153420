"""Whatever producers do, each trigger has one vector, whose values are right for what had arrived, or null."""

import math
import os
import random
from bisect import bisect_left
from itertools import pairwise

import numpy as np
import pytest

from f3.processor.journal import expiry
from f3.processor.journal.blocks import write_blocks
from f3.processor.journal.records import OFFSET, PARTITION
from tests.processor.journal.untidy import (
    GRACE,
    WINDOWS,
    Simulation,
    may_be_null,
    must_precede,
    right_value,
    without_repeats,
)
from tests.support.journals import Player, in_reads

SEEDS = int(os.environ.get("UNTIDY_SEEDS", 60))


def in_sequence(player, partitions):
    """The messages in the order of their sequence numbers."""
    numbered = [
        (seq, partitions[topic][partition][offset])
        for micro_batch in player.micro_batches
        for topic, events in micro_batch.by_topic.items()
        for seq, partition, offset in zip(
            events.seq, events.table[PARTITION].to_pylist(), events.table[OFFSET].to_pylist(), strict=True
        )
    ]
    return [message for _, message in sorted(numbered, key=lambda pair: pair[0])]


def values_of(player):
    return {id: dict(zip(player.names[id], values.tolist(), strict=True)) for id, values in player.vectors}


@pytest.fixture
def seed(request, monkeypatch):
    if request.param % 2:  # So that the bound on memory is reached too.
        monkeypatch.setattr(expiry, "MAX_EVENTS_HELD_BACK", 4)
    return request.param


@pytest.mark.parametrize("seed", range(SEEDS), indirect=True)
def test_each_trigger_has_one_vector_that_is_right_for_what_had_arrived_or_null(seed):
    simulation, player = Simulation(seed), Player()
    journal, sent, released_at = simulation.journal, simulation.traffic.sent, []
    for offset, record in enumerate(journal.records):
        player.read([(offset, record)])
        released_at.append((player.sequencer.seq, player.sequencer.clock_us))
        assert offset + 1 not in simulation.drained or not player.sequencer.merge.held
    sequence, found = in_sequence(player, journal.partitions), values_of(player)
    lost = [message for message in sent if message.read_at == math.inf]
    triggers = {"orders", "visits"} if "v" in journal.served.feature_set.models else {"orders"}
    assert len(sequence) + len(lost) == len(sent)
    assert sorted(id for id, _ in player.vectors) == sorted({m.id for m in sequence if m.topic in triggers})

    lost_until = {}
    for one in lost:  # A loss ends no later than the first event that is left in its partition, or in the topic.
        own = [m for m in sent if m.topic == one.topic and m.read_at < math.inf]
        first = next((m for m in own if m.partition == one.partition), own[-1])
        lost_until[one.topic] = max(lost_until.get(one.topic, 0), first.time, first.sent_at)
        if first.partition != one.partition:  # Nothing is left in its partition.
            lost_until[one.topic] = journal.clock_us
        times = [m.time for m in own if m.partition == first.partition]
        if any(later - earlier > GRACE for earlier, later in pairwise(times)):
            lost_until[one.topic] = max(lost_until[one.topic], first.read_at)  # Those may be a late upload.
    place = {id(message): index for index, message in enumerate(sequence)}
    for trigger in without_repeats(message for message in sequence if message.topic in triggers):
        index = place[id(trigger)]
        arrived = without_repeats(lost + sequence[: index + 1])
        now = released_at[bisect_left(released_at, (index + 1,))][1]
        for name, value in found[trigger.id].items():
            right = right_value(name, trigger, arrived)
            is_excused = may_be_null(name, trigger, arrived, lost_until, now) or (name == "age" and seed % 2)
            assert value == right or (math.isnan(value) and (is_excused or math.isnan(right))), (name, trigger)
        read = {"people" if name == "age" else WINDOWS[name][0] for name in found[trigger.id]}
        later = (message for message in sequence[index + 1 :] if message.topic in read)
        assert not [message for message in later if must_precede(message, trigger, journal.partitions)], trigger


@pytest.mark.parametrize("seed", range(SEEDS // 5), indirect=True)
def test_no_batch_size_or_restart_changes_a_value_or_a_null(seed, tmp_path):
    draw, records = random.Random(seed), Simulation(seed).journal.records
    player, path = Player(), tmp_path / "snapshot"
    for some in in_reads(records, draw):
        player.read(some)
        path.write_bytes(b"".join(write_blocks(player.blocks())))
        before, player = player, Player.from_snapshot(path)
        player.micro_batches, player.vectors, player.late = before.micro_batches, before.vectors, before.late
    whole = Player().read(enumerate(records))
    np.testing.assert_equal(dict(player.vectors), dict(whole.vectors))
    assert sorted(one.value for one in player.late) == sorted(one.value for one in whole.late)


@pytest.mark.parametrize("seed", range(SEEDS // 5), indirect=True)
def test_which_values_are_null_follows_from_the_feature_alone(seed):
    alone, shared = (
        values_of(Player().read(enumerate(Simulation(seed, [names]).journal.records)))
        for names in (("short", "visited", "age"), (*WINDOWS, "age"))
    )
    np.testing.assert_equal(alone, {id: {name: shared[id][name] for name in own} for id, own in alone.items()})
