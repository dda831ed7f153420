"""`f3 release`: works the queue for as long as it runs, or stands by while another does."""

import gc
import time
from collections import Counter
from contextlib import closing
from threading import Event
from typing import get_args

from f3.processor import metrics
from f3.processor.clock import now_ms
from f3.processor.kafka import clients
from f3.processor.kafka.topics import Topics
from f3.processor.releases.checks.trials import warm_up
from f3.processor.releases.queue.catalogue_writer import CatalogueWriter
from f3.processor.releases.queue.election import Election
from f3.processor.releases.queue.queue import Queue
from f3.processor.releases.records import Outcome, Verdict
from f3.processor.releases.releaser import Releaser, log
from f3.processor.settings import Settings

MAX_VERDICTS_LOGGED = 20


def serve(settings: Settings, stop: Event, ready: Event) -> None:
    """Returns once `stop` is set. Rides out outages; raises F3Error for what waiting cannot mend."""
    for outcome in set(get_args(Outcome)) - {"checking"}:
        metrics.RELEASES.labels(outcome)  # At zero, so that its first rise can be seen.
    topics = Topics(settings)
    topics.ensure(topics.artifacts, topics.releases)
    with CatalogueWriter(settings) as writer:
        writer.catch_up()
        writer.serving.usage  # noqa: B018  Publishers hand over their work once this process joins the group.
        warm_up()
        gc.freeze()  # A full collection would walk the whole catalogue, in the middle of some release.
        with closing(Election(settings)) as election:
            log.info(
                "standing by, with %d features and %d models live", len(writer.serving.live), len(writer.serving.models)
            )
            ready.set()
            while not stop.is_set():
                try:
                    writer.poll(0.05)
                    _measure(writer.queue)
                    if election.is_won():
                        _work(settings, writer, election, stop)
                except clients.Unreachable as error:
                    log.warning("%s; trying again", error)
                    time.sleep(0.5)


def _work(settings: Settings, writer: CatalogueWriter, election: Election, stop: Event) -> None:
    writer.hold()  # Also ends the transaction that a crashed service may have left open.
    log.info("working the queue, which holds %d requests", len(writer.queue.tickets))
    with closing(Releaser(settings, writer)) as releaser:
        while not stop.is_set() and election.is_won():
            _report(releaser.step())
            _measure(writer.queue)
            if not releaser.busy:
                writer.serving.usage  # noqa: B018  Worked out now, it will not delay the next request.
    log.info("no longer working the queue")


def _measure(queue: Queue) -> None:
    """A model that waits for a feature is not the queue's fault, so its age does not count."""
    oldest = next((ticket for ticket in queue.tickets.values() if not ticket.is_waiting), None)
    metrics.QUEUE_LENGTH.set(len(queue.tickets))
    metrics.QUEUE_AGE.set(max(0, now_ms() - oldest.queued_ms) / 1000 if oldest else 0)


def _report(verdicts: list[Verdict]) -> None:
    counts = Counter(verdict.outcome for verdict in verdicts)
    for outcome in counts.keys() - {"checking"}:
        metrics.RELEASES.labels(outcome).inc(counts[outcome])
    if len(verdicts) > MAX_VERDICTS_LOGGED:
        log.info("a batch: %s", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        verdicts = [verdict for verdict in verdicts if verdict.outcome == "rejected"]
    for verdict in verdicts:
        log.info("%s: %s (%s)", verdict.name, verdict.outcome, verdict.reason or f"version {verdict.version}")
