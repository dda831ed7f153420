"""The checks that need real events: which a request still lacks, and what the finished ones found."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from f3.artifacts.catalogue.artifact import FeatureArtifact
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.releases.checks.executor import CheckExecutor
from f3.processor.releases.checks.rates import EventRates
from f3.processor.releases.checks.shadows import run_shadows
from f3.processor.releases.checks.trials import run_trials
from f3.processor.releases.queue.queue import Ticket
from f3.processor.releases.records import Figures
from f3.processor.releases.review.budget import check_alone
from f3.processor.releases.review.review import Comparison, Review, Trial, TrialResult
from f3.processor.settings import Settings

TRIALS_AT_ONCE = 2_000
SHADOWS_AT_ONCE = 200
FIGURES_KEPT_SECONDS = 600
DROPPED = "its column would be dropped"


@dataclass
class _Compared:
    """One publish's figures, so that its model need not repeat the comparison that its feature passed."""

    figures: dict[tuple[object, ...], Figures] = field(default_factory=dict)
    at: float = 0.0


@dataclass(frozen=True)
class CheckResults:
    trial: TrialResult
    figures: list[Figures]


class Checks:
    def __init__(self, settings: Settings, rates: EventRates) -> None:
        self._settings, self._rates = settings, rates
        self._registered: tuple[SourceSpec, ...] = ()
        self.trials: CheckExecutor[Trial, TrialResult] = CheckExecutor("trials", self._run_trials, TRIALS_AT_ONCE)
        self.shadows: CheckExecutor[list[Comparison], list[Figures]] = CheckExecutor(
            "shadows", partial(run_shadows, settings=settings), SHADOWS_AT_ONCE
        )
        self._tried: WeakKeyDictionary[Ticket, TrialResult] = WeakKeyDictionary()
        self._compared: dict[str, _Compared] = {}  # By submission.

    @property
    def busy(self) -> bool:
        return bool(self.trials or self.shadows)

    def holds(self, ticket: Ticket) -> bool:
        return ticket in self.trials or ticket in self.shadows

    def findings(self, ticket: Ticket, review: Review, rank: float) -> CheckResults | None:
        """None if a check is still to run, which it then will. Raises InvalidArtifact if it is too costly to try."""
        trial = self._tried.get(ticket) if review.needs_trial else TrialResult()
        if trial is None:
            assert review.artifact is not None
            if isinstance(review.artifact, FeatureArtifact):
                check_alone(review.artifact, self._settings)  # First, as trying it would hold up the executor.
            self.trials.add(ticket, rank, Trial(review.artifact, tuple(review.sources.values()), review.may_be_absent))
            return None
        dropped = [Figures(feature=name, model=ticket.name, complaints=(DROPPED,)) for name in review.dropped]
        if trial.refusal or not review.comparisons:
            return CheckResults(trial, dropped)
        known = self._compared.get(ticket.submission, _Compared()).figures
        wanted = {comparison.key: comparison for comparison in review.comparisons}
        if unknown := [comparison for key, comparison in wanted.items() if key not in known]:
            self.shadows.add(ticket, rank, unknown)
            return None
        return CheckResults(trial, [*dropped, *(known[key] for key in wanted)])

    def start(self, still_queued: set[Ticket], registered: Iterable[SourceSpec]) -> None:
        self._registered = tuple(registered)
        for executor in (self.trials, self.shadows):
            executor.keep_only(still_queued)
            executor.start()

    def _run_trials(self, trials: list[Trial]) -> list[TrialResult]:
        """Also measures the rates, which the budget needs once these have passed."""
        self._rates.measure((spec for trial in trials for spec in trial.sources), self._registered)
        return run_trials(trials, self._settings)

    def collect(self) -> bool:
        """Returns whether any check has ended. Raises Unreachable if its events could not be read."""
        now = time.monotonic()
        if not self.shadows:
            self._compared = {key: one for key, one in self._compared.items() if now - one.at < FIGURES_KEPT_SECONDS}
        trials = self.trials.finished()
        self._tried.update({ticket: result for ticket, _, result in trials})
        shadows = self.shadows.finished()
        for ticket, comparisons, figures in shadows:
            compared = self._compared.setdefault(ticket.submission, _Compared())
            compared.figures.update(zip((comparison.key for comparison in comparisons), figures, strict=True))
            compared.at = now
        return bool(trials or shadows)

    def close(self) -> None:
        self.trials.close()
        self.shadows.close()
