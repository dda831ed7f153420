import pytest

from f3.artifacts.errors import F3Error
from f3.processor.clock import Clock
from f3.processor.kafka.reading import read_all
from f3.processor.reports import WorkerReport
from f3.processor.task.snapshots import list_snapshots
from f3.processor.worker.lifecycle import Lifecycle, WorkerState
from tests.processor.worker.shop import DAY, SECOND, now


class ShiftedClock(Clock):
    """The machine's clock, put forward by what a test sets."""

    def __init__(self, wall_us=0):
        self.ahead_us, self.ahead_seconds = wall_us, 0

    def wall_us(self):
        return super().wall_us() + self.ahead_us

    def monotonic(self):
        return super().monotonic() + self.ahead_seconds


def test_a_worker_restores_runs_drains_and_stops_and_does_not_run_again(deployment, shop, monkeypatch):
    move_to, moves = Lifecycle.move_to, []
    monkeypatch.setattr(Lifecycle, "move_to", lambda own, state: move_to(own, state) or moves.append(state.name))
    shop().publish()
    worker = deployment.start()
    deployment.until(worker.worker.is_ready)
    deployment.stop(worker)
    assert not worker.worker.is_ready()
    with pytest.raises(RuntimeError, match="from STOPPED to RESTORING"):
        worker.worker.run()
    assert moves == ["RESTORING", "RUNNING", "DRAINING", "STOPPED"]


def test_a_worker_that_has_failed_is_not_ready(deployment, shop):
    shop = shop().publish()
    worker = deployment.start()
    shop.send(1)
    shop.check()
    deployment.workers.remove(worker)
    deployment.delete(deployment.topics.journal)
    deployment.topics.ensure()
    assert isinstance(worker.outcome.exception(120), F3Error)
    assert worker.worker.state is WorkerState.FAILED
    assert not worker.worker.is_ready()


def test_a_worker_times_its_chores_by_the_clock_that_it_is_given_and_takes_the_date_from_the_broker(deployment, shop):
    shop, clock, started_us = shop().publish(), ShiftedClock(DAY), now()
    worker = deployment.start(clock=clock, snapshot_every_seconds=3600)
    shop.send(10)
    shop.check()
    assert started_us - SECOND <= worker.progress().clock_us <= now() + SECOND
    report = WorkerReport.model_validate_json(read_all(deployment.settings, deployment.topics.status)[-1].value())
    assert started_us - SECOND <= report.at_ms * 1000 <= now() + SECOND
    assert not list_snapshots(worker.folder.path)
    clock.ahead_seconds = 3601
    deployment.until(lambda: list_snapshots(worker.folder.path))
