"""Rebuilds a task's state from the newest usable snapshot, or else from the journal's base."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from f3.planner.batches import Assignment, Flags
from f3.processor.journal.base import UNREADABLE, read_base
from f3.processor.journal.blocks import Newer
from f3.processor.journal.records import Corrupt
from f3.processor.journal.sequencer import Sequencer, digest_of
from f3.processor.kafka.clients import Unreachable
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import Topics
from f3.processor.settings import Settings
from f3.processor.task.plan_cache import PlanCache
from f3.processor.task.snapshots import Snapshot, list_snapshots
from f3.processor.task.state import State, StateSpec

log = logging.getLogger("f3.worker")


class Start(NamedTuple):
    """A state that has everything before the sequencer's place, made to the plan that was served there."""

    sequencer: Sequencer
    state: State


def restore(settings: Settings, folder: Path, plans: PlanCache, assignment: Assignment, needed_from: int) -> Start:
    """Returns a state at or before the sequence number `needed_from`. Raises F3Error.

    Deletes a snapshot that is damaged, in a newer format, or not of this journal. One that cannot be read for
    another reason, such as a lack of memory, is passed over and kept.
    """
    for seq, path in list_snapshots(folder):
        try:
            snapshot = Snapshot.open(path)
            _check_continues(settings, snapshot.sequencer)
            if start := _from_snapshot(snapshot, plans, assignment.owned, needed_from):
                log.info("restored from the snapshot at event %d", seq)
                return start
        except Unreachable:
            raise
        except (Corrupt, Newer) as error:
            log.warning("discarded the snapshot %s: %s", path, error)
            with suppress(OSError):
                path.unlink()
        except UNREADABLE as error:
            log.warning("passed over the snapshot %s, and kept it: %s", path, str(error) or type(error).__name__)
    base = read_base(settings)
    served = base.sequencer.served
    state = State(StateSpec.of(plans.of(served), served.activation), base.trimmed_until_us)
    state.absorb(base.micro_batch(), assignment.owned)
    return Start(base.sequencer, state)


def _from_snapshot(snapshot: Snapshot, plans: PlanCache, owned: Flags, needed_from: int) -> Start | None:
    """Reads the snapshot's state. None if it is ahead of `needed_from`, or holds the keys of other shards."""
    if snapshot.sequencer.seq > needed_from:
        return None
    plan = plans.of(snapshot.sequencer.served)
    if any(store.sharded for store in plan.stores.values()) and snapshot.about.owned != owned.tolist():
        return None
    return Start(snapshot.sequencer, snapshot.read_state(plan))


def _check_continues(settings: Settings, sequencer: Sequencer) -> None:
    """Raises Corrupt unless the journal has the last record that the snapshot had read."""
    with Follower(settings, Topics(settings).journal, max(sequencer.offset - 1, 0)) as follower:
        is_there = follower.start_offset() < sequencer.offset <= follower.end_offset()
        if not is_there or digest_of(next(follower.catch_up(sequencer.offset)).value()) != sequencer.last_digest:
            raise Corrupt("the journal no longer has its last record")
