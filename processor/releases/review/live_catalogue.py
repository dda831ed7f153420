"""What a catalogue serves, arranged for the questions that releases ask of it."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from f3.artifacts.catalogue.artifact import Artifact, FeatureArtifact, ModelArtifact, pinned_name
from f3.artifacts.catalogue.catalogue import Catalogue, key_of
from f3.artifacts.catalogue.feature_set import FeatureSet
from f3.artifacts.errors import InvalidArtifact
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.releases.review.budget import BudgetUsage
from f3.processor.releases.review.plan_size import PlanSize
from f3.processor.releases.review.state_size import Rates
from f3.processor.settings import Settings


class LiveCatalogue:
    def __init__(self, catalogue: Catalogue) -> None:
        feature_set, self.set_aside = catalogue.resolve()
        self.catalogue = catalogue
        self.features = dict(feature_set.features)  # By label.
        self.live = dict(feature_set.live)  # By name.
        self.models = dict(feature_set.models)
        self.sources = catalogue.registered | dict(feature_set.sources)  # With those that nothing reads.
        self.listless = [model for model in self.models.values() if model.features is None]

    def absorb(self, keys: Iterable[str]) -> bool:
        """Takes in the catalogue's new records if they only add features and fields, as most releases do.

        That costs nothing in proportion to the catalogue. After False, this object is of no more use.
        """
        if len(self.set_aside) != len(self.catalogue.unreadable):
            return False  # What was set aside for lack of something may now be served.
        for key in keys:
            kind, _, label = key.partition("/")
            name = pinned_name(label)
            entry = self.catalogue.registered.get(label) if kind == "source" else self.catalogue.latest(name)
            if key in self.catalogue.unreadable or key in self.set_aside:
                return False
            if isinstance(entry, SourceSpec) and not self.replaces(entry):
                self.sources[entry.topic] = entry
            elif isinstance(entry, FeatureArtifact) and self.current(name) is None and self._covers(entry):
                self.features[entry.label] = self.live[name] = entry
                if "usage" in self.__dict__:
                    self.usage.add(entry)
            else:
                return False
            if "_size" in self.__dict__:
                self._size.add(self._records_of([entry]))
        return True

    @cached_property
    def usage(self) -> BudgetUsage:
        return BudgetUsage(self.features.values())

    def admit(
        self, records: list[tuple[bytes, bytes]], features: list[FeatureArtifact], settings: Settings, rates: Rates
    ) -> None:
        """Counts a release against the limits, or raises InvalidArtifact. `features` are served because of it."""
        added = {key.decode(): value for key, value in records}
        released = [pinned_name(key.partition("/")[2]) for key in added if not key.startswith("source/")]
        superseded = {old.name: old for name in released if (old := self.current(name))}
        dropped = [key_of(old) for old in superseded.values() if not self._is_pinned(old)]
        added |= self._records_of(features)  # Earlier versions that a model pins.
        self._size.check(added, dropped)
        for feature in features:
            replaces = self.live.get(feature.name) if feature.name in superseded else None
            self.usage.admit(feature, settings, rates, all_in_one_model=bool(self.listless), replaces=replaces)
        self._size.add(added)

    def check_size(self, artifacts: list[Artifact]) -> None:
        """Raises InvalidArtifact if no worker could start with the first as its name's live version, and the rest."""
        old = self.current(artifacts[0].name)
        dropped = [key_of(old)] if old and not self._is_pinned(old) else []
        self._size.check({key_of(artifact): artifact.to_json() for artifact in artifacts}, dropped)

    def current(self, name: str) -> Artifact | None:
        return self.live.get(name) or self.models.get(name)

    def versions(self, name: str) -> list[Artifact]:
        """Oldest first, without retirements."""
        versions = sorted(self.catalogue.versions.get(name, {}).items())
        return [artifact for _, artifact in versions if not (artifact.release and artifact.release.retires)]

    def is_retired(self, name: str) -> bool:
        return name in self.catalogue.versions and self.catalogue.latest(name) is None

    def replaces(self, spec: SourceSpec) -> bool:
        """Whether registering this would do more than add fields."""
        return not _includes(spec, self.sources.get(spec.topic, spec))

    def pinning(self, name: str) -> list[ModelArtifact]:
        """The live models that list some version of a feature."""
        return self._pinning.get(name, []) if name in self.live else []

    def readers(self, feature: FeatureArtifact) -> list[ModelArtifact]:
        """Those, and the models with no list that can be given this live feature."""
        alone = FeatureSet({feature.label: feature}, {}, self.sources)
        return self.pinning(feature.name) + [model for model in self.listless if alone.features_of(model)]

    def features_of(self, model: ModelArtifact) -> list[FeatureArtifact]:
        return FeatureSet(self.features, {}, self.sources).features_of(model)

    @cached_property
    def _size(self) -> PlanSize:
        return PlanSize(self._records_of([*self.features.values(), *self.models.values(), *self.sources.values()]))

    def _records_of(self, entries: Iterable[Artifact | SourceSpec]) -> dict[str, bytes]:
        records = self.catalogue.records
        return {key: records[key] for key in map(key_of, entries) if key in records}

    def _is_pinned(self, artifact: Artifact) -> bool:
        return any(artifact.label in (model.features or ()) for model in self.pinning(artifact.name))

    @cached_property
    def _pinning(self) -> dict[str, list[ModelArtifact]]:
        models = defaultdict(list)
        for model in self.models.values():
            for pin in model.features or ():
                models[pinned_name(pin)].append(model)
        return models

    def _covers(self, feature: FeatureArtifact) -> bool:
        known = self.sources
        return all(spec.topic in known and _includes(known[spec.topic], spec) for spec in feature.sources)


def _includes(whole: SourceSpec, part: SourceSpec) -> bool:
    try:
        return whole.merged_with(part) is whole
    except InvalidArtifact:
        return False
