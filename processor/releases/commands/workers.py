"""The workers' own reports, from the status topic."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from confluent_kafka import Message

from f3.artifacts.errors import F3Error, InvalidArtifact
from f3.processor.clock import now_ms
from f3.processor.kafka.reading import Follower, read_all
from f3.processor.kafka.topics import MissingTopic, Topics
from f3.processor.releases.records import parse, some_of
from f3.processor.reports import SILENT_AFTER_SECONDS, WorkerReport
from f3.processor.settings import Settings


def read_workers(settings: Settings) -> list[WorkerReport]:
    """The last report of each worker that has not said goodbye."""
    return _reports(_latest(read_all(settings, Topics(settings).status)))


def is_running(report: WorkerReport) -> bool:
    return now_ms() - report.at_ms < SILENT_AFTER_SECONDS * 1000


def await_switch(settings: Settings, offset: int, timeout: float, labels: Collection[str] = ()) -> list[WorkerReport]:
    """Returns the running workers, once each is at the artifact topic's offset with these warm. Raises F3Error."""
    deadline = time.monotonic() + timeout
    with suppress(MissingTopic), Follower(settings, Topics(settings).status) as follower:
        latest = _latest(follower.catch_up())
        while True:
            running = [report for report in _reports(latest) if is_running(report)]
            behind = [one.worker for one in running if one.catalogue_offset < offset or set(one.warming) & set(labels)]
            if not behind:
                return running
            if time.monotonic() > deadline:
                raise F3Error(
                    f"the change is recorded, but after {timeout:g} s these workers have yet to switch: "
                    f"{some_of(behind)}; do not repeat it, but watch f3 status"
                )
            latest |= _latest(follower.poll(0.1))
    return []


def _latest(records: Iterable[Message]) -> dict[bytes | None, bytes | None]:
    return {record.key(): record.value() for record in records}


def _reports(latest: dict[bytes | None, bytes | None]) -> list[WorkerReport]:
    reports = []
    for value in filter(None, latest.values()):
        with suppress(InvalidArtifact):
            reports.append(parse(WorkerReport, value))
    return sorted(reports, key=lambda report: report.worker)
