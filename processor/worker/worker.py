"""The serving loop: keeps the shards, the state and the open transaction in step."""

import logging
import time
from threading import Event

import numpy as np

from f3.artifacts.errors import F3Error
from f3.planner.opcodes import NEVER
from f3.processor import metrics
from f3.processor.journal.sequencer import Step
from f3.processor.kafka import clients
from f3.processor.kafka.reading import MissingOffset
from f3.processor.kafka.topic_ids import Described, id_of
from f3.processor.kafka.topics import Topics
from f3.processor.settings import Settings
from f3.processor.task.progress import Progress
from f3.processor.task.task import Computer
from f3.processor.worker.commit.output import Output
from f3.processor.worker.commit.shards import Positions, Shards
from f3.processor.worker.ingest.ingester import Ingester
from f3.processor.worker.monitor.cluster import Watcher
from f3.processor.worker.monitor.gauges import announce_plan, measure_state
from f3.processor.worker.monitor.reporter import Reporter
from f3.processor.worker.monitor.trimmer import Trimmer
from f3.processor.worker.rollout.rollout import Planner
from f3.processor.worker.state_folder import StateFolder

TRANSACTION_SECONDS = 0.025  # At most: a transaction ends as soon as there is nothing to do.
BACKLOG_EVENTS, BACKLOG_TRANSACTION_SECONDS = 30_000, 0.1  # Behind this many, the rate matters more than the delay.
QUIET_COMMIT_SECONDS = 0.5  # Positions that moved without output are committed too, so that others can let go.
SNAPSHOT_SLICE_SECONDS, MAX_SLICE_SECONDS = 0.004, 0.25
DRAIN_SECONDS = 8.0
STUCK_SECONDS = 120.0
COMPLAINT_SECONDS = 5.0

log = logging.getLogger("f3.worker")


class Worker:
    """Connects when it is made, and raises F3Error if it cannot."""

    def __init__(self, settings: Settings, folder: StateFolder) -> None:
        self._settings, self._topics, self._folder = settings, Topics(settings), folder
        shard_count = self._topics.ensure()[self._topics.shards]
        self._shards_id = id_of(settings, self._topics.shards)
        self._stop_by: float | None = None
        self._progress = Progress(owned=np.zeros(shard_count, bool))
        self._news = Event()
        self._shards = Shards(settings, shard_count)
        self._duty = self._shards.duty()
        self._output = Output(settings, folder, self._is_out_of_time)
        self._planner = Planner(settings, Described(self._shards_id, shard_count), self.progress, self._news.set)
        self._watcher = Watcher(settings, self.progress, lambda: self._planner.destinations.partitions)
        self._ingester = Ingester(settings, self.progress, self._watcher)
        reporter = Reporter(
            settings,
            folder.tenant.worker_id,
            self.progress,
            self._planner,
            self._watcher,
            self._ingester.unread,
            self._news,
        )
        self._threads = [
            self._ingester,
            self._planner,
            self._watcher,
            Trimmer(settings, self.progress, self._planner),
            reporter,
        ]
        self._computer: Computer | None = None
        self._announced: object = None
        self._heard: object = None
        self._restored_from = -1
        self._complained_at = -COMPLAINT_SECONDS
        self._alive_at = self._committed_at = self._snapshot_at = self._chores_at = time.monotonic()

    def progress(self) -> Progress:
        return self._progress

    def is_live(self) -> bool:
        return time.monotonic() - self._alive_at < STUCK_SECONDS or not self._watcher.is_broker_up or not self._computer

    def is_ready(self) -> bool:
        return self._progress.caught_up and self._shards.has_heard and self._watcher.is_broker_up and not self._stop_by

    def stop(self) -> None:
        """From any thread or a signal handler. `run` then finishes what it has read, commits, and returns."""
        self._stop_by = self._stop_by or time.monotonic() + DRAIN_SECONDS

    def _is_out_of_time(self) -> bool:
        return self._stop_by is not None and time.monotonic() > self._stop_by

    def run(self) -> None:
        for thread in self._threads:
            thread.start()
        try:
            while self._stop_by is None:
                self._turn()
            self._drain()
        finally:
            self._close()

    def _turn(self) -> None:
        self._alive_at = time.monotonic()
        for thread in self._threads:
            thread.check()
        try:
            if computer := self._take_stock():
                self._work(computer)
                self._do_chores(computer)
        except clients.Unreachable as error:
            if time.monotonic() - self._complained_at > COMPLAINT_SECONDS:
                self._complained_at = time.monotonic()
                log.warning("waiting: %s", error)
            time.sleep(0.2)
        except MissingOffset as error:
            self._restore_after(error)

    def _take_stock(self) -> Computer | None:
        """Between transactions, brings the duty in line with the group, and the state in line with the duty."""
        shards = self._shards
        if self._output.opened_at is not None:
            return self._computer
        shards.poll()
        self._output.connect()
        if not shards.has_joined and self._computer is None:
            shards.read_positions(range(shards.count))
        # Other workers keep its shards until it can serve them, unless it needs them to know what to restore.
        if not shards.has_joined and (self._settings.shard_key or (self._computer and self._computer.caught_up)):
            shards.join()
        if unread := shards.assigned - shards.emit_from.keys():
            shards.read_positions(unread)
        self._duty = shards.duty()
        # Only the shards that were just read: the others can be behind merely by events that gave no output.
        redo_from = min((shards.emit_from[shard] for shard in unread), default=NEVER)
        if self._computer and not self._carries_on(self._computer, redo_from):
            self._drop_computer()
        if self._computer is None:
            if self._settings.shard_key and not shards.has_heard:
                time.sleep(0.02)
                return None
            metrics.RESTORING.set(True)
            self._computer = Computer(
                self._settings,
                self._folder.path,
                self._planner.plans,
                self._planner.warming,
                self._duty,
                self._needed_from(),
            )
        return self._computer

    def _carries_on(self, computer: Computer, redo_from: int) -> bool:
        if not np.array_equal(computer.owned, self._duty.owned):
            log.info("owns %d of %d shards", self._duty.owned.sum(), self._shards.count)
            metrics.SHARDS.set(int(self._duty.owned.sum()))
            self._news.set()
            if computer.holds_shards_of_keys:
                return False
            computer.owned = self._duty.owned
        return computer.rewind(redo_from)

    def _drop_computer(self) -> None:
        self._progress = Progress(owned=self._duty.owned)
        self._planner.warming.drop()
        if self._computer:
            log.info("rebuilding the state")
            self._computer.close()
        self._computer = None

    def _restore_after(self, error: MissingOffset) -> None:
        """The journal may have been trimmed under a worker that was far behind, which a newer base mends."""
        first_offset = self._computer.first_offset if self._computer else 0
        if self._restored_from == first_offset:
            raise F3Error(
                f"{error}. Only f3 may delete from the journal; to go on without that history, "
                "start anew under another F3_NAMESPACE"
            )
        self._restored_from = first_offset
        self._commit()
        self._drop_computer()

    def _needed_from(self) -> int:
        return min((self._shards.emit_from or self._shards.committed).values())

    def _work(self, computer: Computer) -> None:
        is_open = self._output.opened_at is not None
        step = computer.upcoming(0 if is_open else 0.02, self._needed_from())
        self._progress = computer.progress()
        if step is not None and computer.must_switch(step, self._needed_from()):
            # The state cannot go back across a switch, so nothing before one is left uncommitted.
            if self._has_uncommitted(computer):
                self._commit()
            else:
                computer.switch(step.served)
            return
        self._announce(computer, step)
        if step is not None:
            self._serve(computer)
            self._progress = computer.progress()
        if self._is_time_to_commit(computer, was_busy=step is not None):
            self._commit()
        computer.settle(min(self._shards.committed.values()))

    def _is_time_to_commit(self, computer: Computer, was_busy: bool) -> bool:
        now, opened_at = time.monotonic(), self._output.opened_at
        if opened_at is None:
            return now - self._committed_at > QUIET_COMMIT_SECONDS
        if was_busy and self._ingester.uncomputed > BACKLOG_EVENTS:
            return now - opened_at > BACKLOG_TRANSACTION_SECONDS
        return not computer.has_work or now - opened_at > TRANSACTION_SECONDS

    def _announce(self, computer: Computer, step: Step | None) -> None:
        """Before a plan's first vector. Those that a replay only passes through are left out."""
        if computer.served is self._announced:
            return
        if (step.served is computer.served and step.end > self._needed_from()) if step else computer.caught_up:
            self._check_deployment(computer)
            self._planner.destinations.prepare(computer.state.recipe.plan)
            announce_plan(computer.state, computer.served)
            self._announced = computer.served

    def _serve(self, computer: Computer) -> None:
        step, batches = computer.run_step(self._duty)
        passes, partitions = computer.state.recipe.plan.passes, self._planner.destinations.partitions
        triggers = {output.layout.model: one.topic for one in passes for output in one.outputs}
        for vectors in batches:
            self._output.send_vectors(vectors, triggers[vectors.layout.model], partitions)
        if step.end > self._duty.emit_from.min():
            self._output.send_leftovers(step, self._duty)

    def _check_deployment(self, computer: Computer) -> None:
        activation = computer.sequencer.served.activation
        if activation.deployment and self._shards.deployments - {activation.deployment}:
            raise F3Error(
                f"topic {self._topics.journal!r} is not the journal that the shards' positions refer to: it was "
                "deleted or replaced; start anew under another F3_NAMESPACE"
            )
        if activation.shards_id not in ("", self._shards_id) and not self._shards.deployments:
            raise F3Error(
                f"topic {self._topics.shards!r} was deleted, and with it the record of what has been served, so "
                "vectors would repeat; start anew under another F3_NAMESPACE"
            )
        if activation.deployment and activation.shards != self._shards.count:
            raise F3Error(
                f"topic {self._topics.shards!r} has {self._shards.count} partitions, but the deployment began with "
                f"{activation.shards}; start anew under another F3_NAMESPACE"
            )

    def _has_uncommitted(self, computer: Computer) -> bool:
        return any(order < computer.order for order in self._shards.emit_from.values())

    def _commit(self) -> None:
        shards, computer = self._shards, self._computer
        self._committed_at = time.monotonic()
        if computer is None or not self._has_uncommitted(computer):
            return
        orders = {shard: max(order, computer.order) for shard, order in shards.emit_from.items()}
        positions = Positions(deployment=computer.served.activation.deployment, orders=orders)
        if (membership := shards.membership()) and self._output.commit(positions, membership):
            shards.emit_from = {shard: orders[shard] for shard in shards.emit_from}
            shards.note_committed(orders)
        else:
            shards.emit_from = {}
            self._output.abort()

    def _do_chores(self, computer: Computer) -> None:
        now = time.monotonic()
        if now - self._snapshot_at > self._settings.snapshot_every_seconds and computer.start_snapshot():
            self._snapshot_at = now
        # Nothing expires during a snapshot, so in a backlog it must keep pace with the long turns.
        computer.snapshots.proceed(min(max(SNAPSHOT_SLICE_SECONDS, now - self._alive_at), MAX_SLICE_SECONDS))
        if (positions := self._watcher.positions) is not self._heard:
            self._heard = positions
            self._shards.hear(positions)
        if now - self._chores_at > 0.5:
            self._chores_at = now
            self._check_deployment(computer)
            metrics.RESTORING.set(not computer.caught_up)
            metrics.HELD_EVENTS.set(computer.sequencer.merge.held)
            measure_state(computer.state)

    def _drain(self) -> None:
        log.info("stopping")
        self._ingester.stop(DRAIN_SECONDS / 2)
        while self._computer and self._progress.caught_up and not self._is_out_of_time():
            if not (self._ingester.uncomputed or self._computer.is_mid_record):
                break
            self._turn()
        self._commit()
        self._shards.close()
        if self._computer:
            self._computer.snapshots.cancel()
            self._computer.start_snapshot()
            self._computer.snapshots.proceed(float("inf"))

    def _close(self) -> None:
        self._output.close()
        for thread in self._threads:
            thread.stop()
        self._shards.close()
        for thread in self._threads:
            thread.stop(3)
        if self._computer:
            self._computer.close()
