"""`f3 publish`: queues each feature and model, and waits for their verdicts."""

import math
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Unpack

from f3.artifacts.catalogue.artifact import MAX_ARTIFACT_BYTES, ModelArtifact
from f3.artifacts.catalogue.catalogue import record_of
from f3.artifacts.dsl.loading import Compiled, Problem
from f3.artifacts.errors import InvalidArtifact
from f3.artifacts.gc_pause import gc_paused
from f3.processor.kafka import clients
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import Topics, size_complaint
from f3.processor.kafka.writing import write
from f3.processor.releases.commands.requests import Options, declaration_digest, rejection_of, requests_of
from f3.processor.releases.queue.election import service_is_active
from f3.processor.releases.records import (
    PRODUCER_DEFAULTS,
    KeyValue,
    Request,
    Verdict,
    parse,
    request_key,
)
from f3.processor.settings import Settings

# With a service at work, a publish needs no catalogue writer, and importing one takes as long as a verdict.
if TYPE_CHECKING:
    from f3.processor.releases.queue.catalogue_writer import CatalogueWriter

# Beyond this many, reading the catalogue is cheaper than queueing what it holds already.
MANY_ARTIFACTS = 500
LOOK_FOR_SERVICE_SECONDS = 0.5
SLOW_TRIAL_SECONDS = 3.0


def publish(
    settings: Settings,
    compiled: Compiled,
    *,
    on_verdict: Callable[[Verdict], None] = lambda verdict: None,
    on_slow_trial: Callable[[], None] = lambda: None,
    **options: Unpack[Options],
) -> list[Verdict]:
    """Returns a verdict for each definition and each file that failed. Works the queue if no service does.

    `on_verdict` hears each as it comes, and "checking" ones too. `on_slow_trial` is called at most once.
    Raises F3Error if Kafka fails; what has been queued by then stays queued.
    """
    drafts = requests_of(compiled, options)
    with gc_paused(), ExitStack() as stack:
        submission = _Submission(settings, stack, on_verdict, on_slow_trial)
        return submission.run(compiled, drafts)


class _Submission:
    def __init__(
        self,
        settings: Settings,
        stack: ExitStack,
        on_verdict: Callable[[Verdict], None],
        on_slow_trial: Callable[[], None],
    ) -> None:
        self._settings, self._stack = settings, stack
        self._on_verdict, self._on_slow_trial = on_verdict, on_slow_trial
        topics = Topics(settings)
        self._topic, self._id = topics.releases, uuid.uuid4().hex
        self._admin = clients.admin(settings)
        with ThreadPoolExecutor(1) as pool:  # Each client spends a while connecting, so they do it together.
            producer = pool.submit(clients.producer, settings, defaults=PRODUCER_DEFAULTS)
            topics.ensure(topics.artifacts, topics.releases)
        self._producer = producer.result()
        self._verdicts: list[Verdict] = []
        self._outstanding: set[str] = set()
        self._writer: CatalogueWriter | None = None

    def run(self, compiled: Compiled, requests: dict[str, Request]) -> list[Verdict]:
        served = service_is_active(self._admin, self._settings)
        if not served or len(requests) > MANY_ARTIFACTS:
            requests = self._without_unchanged(compiled, requests, hold=not served)
        self._write([record for problem in compiled.problems for record in self._reject(problem)])
        specs = {spec for name in requests for spec in compiled.declared[name]}
        start = self._write([(f"declaration/{declaration_digest(spec)}", record_of(spec)[1]) for spec in specs])
        if requests:
            end = self._write(self._queueing(requests, compiled))
            # Second, so that it connects while the requests are being checked.
            follower = self._stack.enter_context(Follower(self._settings, self._topic, start))
            self._await(follower, served, end)
        elif not served:
            self._work(None, None)
        return self._verdicts

    def _without_unchanged(self, compiled: Compiled, requests: dict[str, Request], hold: bool) -> dict[str, Request]:
        from f3.processor.releases.review.review import Reviewer

        writer = self._open_writer()
        writer.hold() if hold else writer.catch_up()
        reviewer = Reviewer(writer.serving)
        # These go through the queue even so: to stay in order, or to clear a rejection from the status.
        unsettled = {ticket.name for ticket in writer.queue.tickets.values()} | writer.queue.rejections().keys()
        left: dict[str, Request] = {}
        for name, request in requests.items():
            artifact, current = request.artifact, writer.serving.current(name)
            follows = isinstance(artifact, ModelArtifact) and bool(left)
            with suppress(InvalidArtifact):
                if current and name not in unsettled and not follows:
                    review = reviewer.review(request, compiled.declared[name])
                    if review.artifact is None and not review.registrations:
                        notes = tuple(review.notes)
                        self._hear(Verdict(name=name, outcome="unchanged", version=current.version, notes=notes))
                        continue
            left[name] = request
        return left

    def _reject(self, problem: Problem) -> Iterator[KeyValue]:
        """What does not compile is never queued, but `f3 status` should still know of it."""
        verdict = rejection_of(problem, self._id)
        self._hear(verdict)
        if problem.name:
            yield f"verdict/{verdict.name}", verdict.model_dump_json().encode()

    def _queueing(self, requests: dict[str, Request], compiled: Compiled) -> Iterator[KeyValue]:
        for name, request in requests.items():
            value = request.model_dump_json().encode()
            if len(value) > MAX_ARTIFACT_BYTES:
                too_long = f"it is over {MAX_ARTIFACT_BYTES:,} bytes long; split it"
                yield from self._reject(Problem(name, compiled.places[name], too_long))
            elif too_long := size_complaint(self._settings, self._topic, len(value)) or "":
                yield from self._reject(Problem(name, compiled.places[name], too_long))
            else:
                self._outstanding.add(name)
                yield request_key(self._id, name), value

    def _await(self, follower: Follower, served: bool, end: int) -> None:
        while self._outstanding and served:
            look_at = time.monotonic() + LOOK_FOR_SERVICE_SECONDS
            while self._outstanding and time.monotonic() < look_at:
                self._listen(follower, 0.1)
            served = not self._outstanding or service_is_active(self._admin, self._settings)
        if not served:
            self._work(follower, end)

    def _work(self, follower: Follower | None, end: int | None) -> None:
        """Until this publish has its verdicts, and what others left in the queue before it has too."""
        writer = self._open_writer()
        writer.hold()
        writer.catch_up()
        if not writer.queue.tickets and not self._outstanding:
            return
        from f3.processor.releases.releaser import Releaser  # Brings in Arrow, which a service would spare us.

        slow_at = time.monotonic() + SLOW_TRIAL_SECONDS
        with closing(Releaser(self._settings, writer, until=end or writer.queue.offset)) as releaser:
            while self._outstanding or releaser.busy:
                releaser.step(0.002)
                if releaser.is_trying and time.monotonic() > slow_at:
                    slow_at = math.inf
                    self._on_slow_trial()
                if follower:
                    self._listen(follower, 0)

    def _listen(self, follower: Follower, timeout: float) -> None:
        own = self._id.encode()
        for record in follower.poll(timeout):
            key, value = record.key() or b"", record.value()
            if value is None and key.startswith(b"request/" + own):
                # Its verdict came first, unless a later one for the name has been compacted over it.
                name = key.decode().rpartition("/")[2]
                if name in self._outstanding:
                    reason = "its verdict was replaced before it could be read; see f3 history"
                    self._hear(Verdict(name=name, outcome="rejected", reason=reason))
            elif value and key.startswith((b"verdict/", b"progress/")) and own in value:
                verdict = parse(Verdict, value)
                if verdict.submission == self._id and verdict.name in self._outstanding:
                    self._hear(verdict)

    def _hear(self, verdict: Verdict) -> None:
        if verdict.outcome != "checking":
            self._outstanding.discard(verdict.name)
            self._verdicts.append(verdict)
        self._on_verdict(verdict)

    def _open_writer(self) -> "CatalogueWriter":
        from f3.processor.releases.queue.catalogue_writer import CatalogueWriter

        self._writer = self._writer or self._stack.enter_context(CatalogueWriter(self._settings))
        return self._writer

    def _write(self, records: Iterator[KeyValue] | list[KeyValue]) -> int:
        return write(self._producer, self._settings, self._topic, records)
