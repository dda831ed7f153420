"""The standard check on real events: can they be read as declared, and does the feature run on them?"""

from collections import Counter
from functools import cached_property

import numpy as np
import pyarrow.compute as pc
from confluent_kafka import Message

from f3.artifacts.catalogue.artifact import Artifact, FeatureArtifact, ModelArtifact
from f3.artifacts.dsl.definitions import Feature
from f3.artifacts.dsl.sources import Source
from f3.artifacts.graph.schema import TIME, SourceSpec, list_of
from f3.processor.codecs.decoder import Decoded, Decoder
from f3.processor.codecs.events.limits import SECONDS_ADVICE, seem_to_be_seconds
from f3.processor.kafka.clients import Unreachable
from f3.processor.releases.checks.probing import Sample, decoded_tails, described, probe, servable, together, values_of
from f3.processor.releases.checks.samples import TopicTails
from f3.processor.releases.review.review import Trial, TrialResult
from f3.processor.settings import Settings

TRIAL_EVENTS = 2_000


def run_trials(trials: list[Trial], settings: Settings) -> list[TrialResult]:
    """Those with the same sources share one plan. Raises only Unreachable."""
    tails = TopicTails(settings, TRIAL_EVENTS)
    groups: dict[tuple[SourceSpec, ...], list[Artifact]] = {}
    for trial in trials:
        groups.setdefault(trial.sources, []).append(trial.artifact)
    results: dict[str, TrialResult] = {}
    for sources, artifacts in groups.items():
        try:
            has_events = any(tails.of(spec.topic) for spec in sources)
            sample = decoded_tails(tails, sources, settings) if has_events else {}
        except Unreachable:
            raise
        except Exception as error:
            results |= {
                a.name: TrialResult(f"it could not be tried on recent events: {described(error)}") for a in artifacts
            }
        else:
            results |= _try(artifacts, sample) if sample else {}
    return [results.get(trial.artifact.name, TrialResult()) for trial in trials]


def warm_up() -> None:
    """Loads the kernels, which would otherwise delay a service's first trial."""
    source = Source("warm-up", time="ts", id="id", fields={"key": str, "value": float})
    window = source.by("key").window("1h")
    feature = Feature("warm_up", window.mean(source.value) / window.count(where=source.key == "a"))
    [spec] = feature.specs
    message = Message(value=b'{"ts": 0, "id": "a", "key": "a", "value": 1}')
    _try([feature.compile()], {spec: Decoder(spec).decode([message], 0)})


def _try(artifacts: list[Artifact], sample: Sample) -> dict[str, TrialResult]:
    readings = {spec.topic: _Reading(spec, decoded) for spec, decoded in sample.items()}
    results, features = {}, []
    for artifact in artifacts:
        refusals = (readings[spec.topic].refusal(spec) for spec in artifact.sources)
        notes = (note for spec in artifact.sources for note in readings[spec.topic].notes)
        results[artifact.name] = TrialResult(next(filter(None, refusals), None), tuple(notes))
        if isinstance(artifact, FeatureArtifact) and not results[artifact.name].refusal:
            features.append(artifact)
    for spec in (spec for spec in sample if spec.key is None):
        for each in (None, *sorted(filter(None, set(map(list_of, spec.fields))))):
            model = probe(spec, each)
            chosen = servable(features, model, sample)
            for feature, ran in zip(chosen, _run(chosen, model, sample), strict=True):
                results[feature.name] = TrialResult(ran.refusal, results[feature.name].notes + ran.notes)
            names = {feature.name for feature in chosen}
            features = [feature for feature in features if feature.name not in names]
    return results


def _run(features: list[FeatureArtifact], model: ModelArtifact, sample: Sample) -> list[TrialResult]:
    def run(some: list[FeatureArtifact]) -> list[TrialResult]:
        starts = np.cumsum([0, *(len(feature.graph) for feature in some)])
        rows, always_null = 0, np.ones(starts[-1], bool)
        for values in values_of(some, model, sample):
            rows += len(values)
            always_null &= np.isnan(values).all(axis=0)
        empty = TrialResult(notes=(f"it is null for all {rows:,} recent events",))
        return [empty if rows and always_null[start] else TrialResult() for start in starts[:-1]]

    return together(features, run, lambda _, cause: TrialResult(f"it failed on recent events: {cause}"))


class _Reading:
    """How well a topic's recent messages fit a declaration."""

    def __init__(self, spec: SourceSpec, decoded: Decoded) -> None:
        self._spec, self._decoded = spec, decoded
        self._dead = [reason for _, reason in decoded.dead if not reason.startswith("tombstone")]

    def refusal(self, read: SourceSpec) -> str | None:
        if self._dead and not len(self._decoded.table):
            return (
                f"none of the last {len(self._dead):,} messages of {read.topic!r} can be used ({self._commonest}); "
                "check the source's time=, time_unit= and encoding="
            )
        return next((self._ill_typed[path] for path in read.fields if path in self._ill_typed), None)

    @cached_property
    def notes(self) -> list[str]:
        topic, table, notes = self._spec.topic, self._decoded.table, []
        if len(self._dead) > len(table):
            notes.append(f"most recent messages of {topic!r} would be dead letters ({self._commonest})")
        # Made-up times that began at 0 can end there too. Workers see the first events, and so they decide.
        if seem_to_be_seconds(table[TIME], self._spec.time_unit):
            notes.append(f"{self._spec.time!r} in {topic!r} {SECONDS_ADVICE}")
        return notes

    @cached_property
    def _commonest(self) -> str:
        [(kind, _)] = Counter(reason.partition(":")[0] for reason in self._dead).most_common(1)
        return next(reason for reason in self._dead if reason.startswith(kind))

    @cached_property
    def _ill_typed(self) -> dict[str, str]:
        complaints = {}
        for path, wrong in self._decoded.ill_typed.items():
            if path in self._spec.fields:
                column = self._decoded.table[path]
                right = pc.count(pc.list_flatten(column) if list_of(path) else column).as_py()
                if wrong > right:
                    complaints[path] = (
                        f"{path!r} is declared as {self._spec.fields[path]}, but {wrong:,} of its last "
                        f"{wrong + right:,} values in {self._spec.topic!r} are not; declare the type that they have"
                    )
        return complaints
