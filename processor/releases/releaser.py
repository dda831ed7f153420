"""Works the queue: reviews each request, has its checks run, and commits the verdicts in batches."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

from f3.artifacts.catalogue.artifact import MAX_ARTIFACT_BYTES, ModelArtifact, Release, pinned_name
from f3.artifacts.catalogue.catalogue import record_of
from f3.artifacts.errors import InvalidArtifact
from f3.artifacts.gc_pause import gc_paused
from f3.processor.clock import now_ms
from f3.processor.kafka.topics import Topics, size_complaint
from f3.processor.releases.checks.checks import DROPPED, CheckResults, Checks
from f3.processor.releases.checks.rates import EventRates
from f3.processor.releases.queue.priority import rank
from f3.processor.releases.queue.queue import QueueState, Ticket
from f3.processor.releases.records import MAX_REASON_LENGTH, Figures, KeyValue, Outcome, Verdict
from f3.processor.releases.review.live_catalogue import LiveCatalogue
from f3.processor.releases.review.pins import Missing
from f3.processor.releases.review.registering import check_since
from f3.processor.releases.review.review import Review, Reviewer
from f3.processor.settings import Settings

VERDICTS_AT_ONCE = 2_000
MAX_FIGURES = 20

log = logging.getLogger("f3.releases")
log.addHandler(logging.NullHandler())


class Writer(Protocol):
    """Where requests come from and versions go: a CatalogueWriter, or a dry run's memory."""

    @property
    def queue(self) -> QueueState: ...

    @property
    def serving(self) -> LiveCatalogue: ...

    @property
    def is_held(self) -> bool: ...

    def hold(self) -> None: ...

    def poll(self, timeout: float = 0.0) -> bool: ...

    def commit(
        self, artifacts: Iterable[tuple[bytes, bytes]], queue: Iterable[KeyValue], models_to_come: Collection[str] = ()
    ) -> bool: ...


@dataclass
class _Batch:
    """One transaction. Each member was reviewed without the others, so none may depend on another."""

    artifacts: list[tuple[bytes, bytes]] = field(default_factory=list)
    queue: list[KeyValue] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    kind: str | None = None  # Features and models bear on each other's reviews; a registration, on all.

    def takes(self, kind: str) -> bool:
        return self.kind is None or self.kind == kind != "source"

    @property
    def is_full(self) -> bool:
        return len(self.verdicts) >= VERDICTS_AT_ONCE or self.kind == "source"


class Releaser:
    """With `until`, leaves alone the requests from that offset on, which have a publisher of their own."""

    def __init__(
        self, settings: Settings, writer: Writer, until: int | None = None, rates: EventRates | None = None
    ) -> None:
        self._settings, self._writer, self._until = settings, writer, until
        self._rates = rates or EventRates(settings)
        self._checks = Checks(settings, self._rates)
        self._ranks: WeakKeyDictionary[Ticket, float] = WeakKeyDictionary()
        # For a waiting model, the name that it lacks and that name's next version.
        self._lacks: WeakKeyDictionary[Ticket, tuple[str, int]] = WeakKeyDictionary()
        self._has_news = True

    @property
    def busy(self) -> bool:
        return self._has_news or self._checks.busy

    @property
    def is_trying(self) -> bool:
        return bool(self._checks.trials)

    def step(self, timeout: float = 0.1) -> list[Verdict]:
        """Waits for something to do, does up to one transaction's worth, and returns its verdicts.

        After an F3Error, such as Unreachable, it may be called again.
        """
        had_news, self._has_news = self._has_news, True
        patience = 0.0 if had_news else min(timeout, 0.003) if self._checks.busy else timeout
        with gc_paused():
            if self._writer.poll(patience) | self._checks.collect() | had_news:
                return self._work()
        self._has_news = False
        return []

    def close(self) -> None:
        self._checks.close()

    def _work(self) -> list[Verdict]:
        batch = _Batch()
        if self._due():
            self._writer.hold()
        if self._writer.is_held:
            reviewer = Reviewer(self._writer.serving)
            for ticket in sorted(self._due(), key=self._rank):
                self._handle(ticket, reviewer, batch)
                if batch.is_full:
                    break
        self._checks.start(set(self._writer.queue.tickets.values()), self._writer.serving.sources.values())
        self._has_news = bool(batch.queue)
        if not batch.queue:
            return []
        return batch.verdicts if self._writer.commit(batch.artifacts, batch.queue, self._models_to_come(batch)) else []

    def _models_to_come(self, batch: _Batch) -> list[str]:
        """The models of the batch's publishes that stay queued after it, except those that wait for a feature."""
        decided = {(one.submission, one.name) for one in batch.verdicts if one.outcome != "checking"}
        submissions = {submission for submission, _ in decided}
        names = []
        for ticket in self._writer.queue.tickets.values() if batch.artifacts else ():
            if ticket.submission in submissions and (ticket.submission, ticket.name) not in decided:
                with suppress(InvalidArtifact):
                    if not ticket.is_waiting and ticket.request.artifact.kind == "model":
                        names.append(ticket.name)
        return names

    def _due(self) -> list[Ticket]:
        """The requests that nothing holds up. Those for one name go in the order in which they came."""
        first: dict[str, Ticket] = {}
        for ticket in self._writer.queue.tickets.values():
            earlier = first.setdefault(ticket.name, ticket)
            if earlier is not ticket:
                self._lacks.pop(earlier, None)
        return [
            ticket
            for ticket in first.values()
            if (self._until is None or ticket.offset < self._until or ticket.is_waiting)
            and not self._checks.holds(ticket)
            and not self._still_lacks(ticket)
        ]

    def _still_lacks(self, ticket: Ticket) -> bool:
        if not ticket.is_waiting or ticket not in self._lacks:
            return False
        name, version = self._lacks[ticket]
        return self._writer.serving.catalogue.next_version(name) == version

    def _rank(self, ticket: Ticket) -> float:
        if ticket not in self._ranks:
            try:
                self._ranks[ticket] = rank(ticket.request.artifact, ticket.queued_ms, self._writer.serving)
            except InvalidArtifact:
                self._ranks[ticket] = 0.0
        return self._ranks[ticket]

    def _handle(self, ticket: Ticket, reviewer: Reviewer, batch: _Batch) -> None:
        try:
            verdict = self._judge(ticket, reviewer, batch)
        except Missing as missing:
            self._lacks[ticket] = (missing.name, self._writer.serving.catalogue.next_version(missing.name))
            if any(other.name == ticket.name for other in self._others(ticket)):
                verdict = self._verdict(ticket, "rejected", "a later publish replaced it while it waited")
            else:
                verdict = self._verdict(ticket, "waiting", str(missing))
        except InvalidArtifact as error:
            verdict = self._verdict(ticket, "rejected", str(error))
        except Exception as error:  # Left in the queue, it would stop every releaser that met it.
            log.exception("checking %s", ticket.name)
            verdict = self._verdict(ticket, "rejected", f"f3 failed while checking it ({error!r}); please report this")
        said = ticket.progress
        if verdict and not (said and (said.outcome, said.reason) == (verdict.outcome, verdict.reason)):
            batch.queue += ticket.records_of(verdict)
            batch.verdicts.append(verdict)

    def _judge(self, ticket: Ticket, reviewer: Reviewer, batch: _Batch) -> Verdict | None:
        """None if there is nothing to say yet."""
        request = ticket.request
        if isinstance(request.artifact, ModelArtifact) and self._follows_its_features(ticket, request.artifact):
            return None
        review = reviewer.review(request, self._writer.queue.declared(request))
        if any(spec.since_us is not None for spec in review.registrations):
            alongside = {other.name for other in self._others(ticket) if other.submission == ticket.submission}
            check_since(review.registrations, self._writer.serving, alongside | {ticket.name})
        findings = self._checks.findings(ticket, review, self._rank(ticket))
        if findings is None:
            return self._verdict(ticket, "checking", "a shadow run") if ticket in self._checks.shadows else None
        if findings.trial.refusal:
            raise InvalidArtifact(findings.trial.refusal)
        if refused := [one for one in findings.figures if one.complaints and not request.accepts_shift_of(one.feature)]:
            return self._verdict(ticket, "rejected", _refusal(refused), figures=findings.figures)
        kind = "source" if review.registrations else request.artifact.kind
        if review.artifact is None and not review.registrations:
            return self._verdict(ticket, "unchanged", notes=review.notes)
        return self._release(ticket, review, findings, batch, kind) if batch.takes(kind) else None

    def _release(self, ticket: Ticket, review: Review, findings: CheckResults, batch: _Batch, kind: str) -> Verdict:
        serving, request = self._writer.serving, ticket.request
        records = [record_of(spec) for spec in review.registrations]
        notes = [*review.notes, *findings.trial.notes]
        notes += [f"it declares {spec.topic!r} anew" for spec in review.registrations if serving.replaces(spec)]
        if review.artifact is None:
            if too_long := size_complaint(self._settings, Topics(self._settings).artifacts, len(records[-1][1])):
                raise InvalidArtifact(too_long)
            serving.admit(records, [], self._settings, {})
            verdict = self._verdict(ticket, "unchanged", notes=notes)
        else:
            shifts = [figures for figures in findings.figures if figures.complaints]
            notes += [f"accepted: {_complaint(figures)}" for figures in shifts[:MAX_FIGURES]]
            release = Release(
                at_ms=now_ms(),
                by=request.by,
                accepted=request.accept if shifts else None,
                accepts_cold=ticket.name in request.accept_cold,
            )
            version = serving.catalogue.next_version(ticket.name)
            records.append(record_of(review.artifact.revised(version=version, release=release)))
            if len(records[-1][1]) > MAX_ARTIFACT_BYTES:
                raise InvalidArtifact(f"it is over {MAX_ARTIFACT_BYTES:,} bytes long; split it")
            serving.admit(records, review.features, self._settings, self._rates.known)
            verdict = self._verdict(ticket, "released", version=version, notes=notes, figures=findings.figures)
        batch.artifacts += records
        batch.kind = kind
        return verdict

    def _follows_its_features(self, ticket: Ticket, model: ModelArtifact) -> bool:
        """A model is judged after those features of its own publish that it reads."""
        ahead = {o.name for o in self._others(ticket) if o.submission == ticket.submission and o.offset < ticket.offset}
        if model.features is None:
            return any(not o.is_waiting for o in self._others(ticket) if o.name in ahead)
        return bool(ahead) and not ahead.isdisjoint(map(pinned_name, model.features))

    def _others(self, ticket: Ticket) -> Iterator[Ticket]:
        return (other for other in self._writer.queue.tickets.values() if other is not ticket)

    def _verdict(
        self,
        ticket: Ticket,
        outcome: Outcome,
        reason: str = "",
        *,
        version: int | None = None,
        notes: list[str] | None = None,
        figures: list[Figures] | None = None,
    ) -> Verdict:
        current = self._writer.serving.current(ticket.name)
        return Verdict(
            name=ticket.name,
            submission=ticket.submission,
            outcome=outcome,
            version=version or (current.version if current else None),
            reason=reason[:MAX_REASON_LENGTH],
            notes=tuple(notes or ()),
            figures=tuple(sorted(figures or (), key=lambda one: not one.complaints)[:MAX_FIGURES]),
        )


def _complaint(figures: Figures) -> str:
    return f"{figures.feature}, as {figures.model} reads it: {'; '.join(figures.complaints)}"


def _refusal(shifts: list[Figures]) -> str:
    more = f" (and {len(shifts) - 1:,} more)" if len(shifts) > 1 else ""
    what = "it would shift the model's input" if shifts[0].complaints == (DROPPED,) else "it failed the shadow run"
    way_out = f'add --accept-shift "why", which --shift-of {shifts[0].feature} limits to this feature'
    return f"{what}. {_complaint(shifts[0])}{more}. If you mean it, {way_out}"
