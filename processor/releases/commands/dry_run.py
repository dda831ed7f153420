"""`f3 publish --dry-run`: every check of a publish, on a copy of the catalogue. Writes nothing to Kafka."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Unpack

from f3.artifacts.catalogue.artifact import FeatureArtifact
from f3.artifacts.catalogue.catalogue import Catalogue, record_of
from f3.artifacts.dsl.loading import Compiled
from f3.planner.compile.cost import CostTotal
from f3.processor.catalogue.follower import read_catalogue
from f3.processor.clock import now_ms
from f3.processor.releases.checks.coverage import Coverage, Covered
from f3.processor.releases.checks.rates import EventRates
from f3.processor.releases.commands.history import content_id_of
from f3.processor.releases.commands.requests import Options, declaration_digest, rejection_of, requests_of
from f3.processor.releases.commands.workers import is_running, read_workers
from f3.processor.releases.queue.queue import QueueState
from f3.processor.releases.records import KeyValue, Verdict, request_key
from f3.processor.releases.releaser import Releaser
from f3.processor.releases.review.live_catalogue import LiveCatalogue
from f3.processor.releases.review.state_size import StateSize
from f3.processor.settings import Settings

SUBMISSION = "dry-run"


@dataclass(frozen=True)
class ColumnChanges:
    added: list[str]
    changed: list[str]  # To another computation.
    dropped: list[str]


@dataclass(frozen=True)
class TotalCost:
    """Of all served features, as estimated."""

    cpu_us_per_event: float
    state_bytes_per_event: float
    state_bytes: float  # With full windows, at the topics' present rates.


@dataclass
class Preview:
    verdicts: list[Verdict]
    cost_before: TotalCost
    cost_after: TotalCost
    content_ids: dict[str, str] = field(default_factory=dict)  # Of what would be released, by name.
    columns: dict[str, ColumnChanges] = field(default_factory=dict)  # By model.
    # By feature, the new window that history covers least. Empty if no running worker says what history there is.
    warm_up: dict[str, Covered] = field(default_factory=dict)


def dry_run(settings: Settings, compiled: Compiled, **options: Unpack[Options]) -> Preview:
    """What a publish would do if the queue were empty. Raises F3Error if Kafka fails."""
    writer = _MemoryWriter(read_catalogue(settings))
    before = LiveCatalogue(writer.catalogue)
    requests = requests_of(compiled, options)
    specs = {spec for specs in compiled.declared.values() for spec in specs}
    writer.commit([], [(f"declaration/{declaration_digest(spec)}", record_of(spec)[1]) for spec in specs])
    writer.commit(
        [], [(request_key(SUBMISSION, name), one.model_dump_json().encode()) for name, one in requests.items()]
    )
    verdicts: dict[str, Verdict] = {}
    rates = EventRates(settings)
    with closing(Releaser(settings, writer, rates=rates)) as releaser:
        while releaser.busy:
            verdicts |= {verdict.name: verdict for verdict in releaser.step()}
    after = writer.serving
    rates.measure(specs, after.sources.values())
    rejections = [rejection_of(problem, SUBMISSION) for problem in compiled.problems]
    preview = Preview([*rejections, *verdicts.values()], _total_cost(before, rates), _total_cost(after, rates))
    released = [new for one in verdicts.values() if one.outcome == "released" and (new := after.current(one.name))]
    preview.content_ids = {artifact.name: content_id_of(artifact, writer.catalogue) for artifact in released}
    preview.columns = dict(_column_changes(before, after))
    preview.warm_up = dict(_warm_up(settings, [one for one in released if isinstance(one, FeatureArtifact)], before))
    return preview


class _MemoryWriter:
    """Takes the place of a CatalogueWriter, and keeps what is committed to itself."""

    is_held = True

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue, self.queue, self.serving = catalogue, QueueState(), LiveCatalogue(catalogue)
        self._offset = 0

    def hold(self) -> None:
        pass

    def poll(self, timeout: float = 0.0) -> bool:
        time.sleep(timeout)
        return False

    def commit(
        self, artifacts: Iterable[tuple[bytes, bytes]], queue: Iterable[KeyValue], models_to_come: Collection[str] = ()
    ) -> bool:
        keys = []
        for raw_key, artifact in artifacts:
            self.catalogue.apply(raw_key, artifact)
            keys.append(raw_key.decode())
        if keys and not self.serving.absorb(keys):
            self.serving = LiveCatalogue(self.catalogue)
        for key, value in queue:
            self._offset += 1
            self.queue.apply(key, value, self._offset, now_ms())
        return True


def _total_cost(live: LiveCatalogue, rates: EventRates) -> TotalCost:
    cost, state = CostTotal(live.features.values()).total, StateSize(live.features.values())
    return TotalCost(cost.cpu_us_per_event, cost.state_bytes_per_event, state.total_bytes(rates.known))


def _column_changes(before: LiveCatalogue, after: LiveCatalogue) -> Iterator[tuple[str, ColumnChanges]]:
    for name in sorted(after.models):
        old, new = _columns(before, name), _columns(after, name)
        if old != new:
            added, dropped = [one for one in new if one not in old], [one for one in old if one not in new]
            yield name, ColumnChanges(added, [one for one in new if old.get(one, new[one]) != new[one]], dropped)


def _columns(live: LiveCatalogue, model: str) -> dict[str, str]:
    """The node id of each column, by its name."""
    features = live.features_of(live.models[model]) if model in live.models else []
    return {name: node.id for feature in features for name, node in zip(feature.columns, feature.graph, strict=True)}


def _warm_up(
    settings: Settings, features: list[FeatureArtifact], before: LiveCatalogue
) -> Iterator[tuple[str, Covered]]:
    serving = [report for report in read_workers(settings) if is_running(report) and report.phase == "serving"]
    if not serving:
        return
    coverage = Coverage(min(serving, key=lambda report: report.lag_events).sources)
    for feature in features:
        old = before.live.get(feature.name)
        if (old is None or old.graph != feature.graph) and (windows := coverage.of(feature)):
            yield feature.name, max(windows, key=lambda one: (one.null_for_us, -one.share, one.window_us))
