"""The features, models and sources that are served together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from f3.artifacts.catalogue.artifact import MAX_MODEL_WIDTH, FeatureArtifact, ModelArtifact
from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.catalogue.signature import Outline
from f3.artifacts.errors import InvalidArtifact, choose_from
from f3.artifacts.graph.nodes import Read
from f3.artifacts.graph.schema import TIME, SourceSpec, list_of


@dataclass(frozen=True)
class Lineup:
    features: Mapping[str, FeatureArtifact] = field(default_factory=dict)  # By label: the live and the pinned.
    models: Mapping[str, ModelArtifact] = field(default_factory=dict)  # By name; their pins are labels.
    sources: Mapping[str, SourceSpec] = field(default_factory=dict)  # By topic, with every registered field.

    def with_models(self, models: Mapping[str, ModelArtifact], sources: Mapping[str, SourceSpec]) -> "Lineup":
        """The same features, which need not be sorted again."""
        lineup = Lineup(self.features, models, sources)
        if "_newest" in vars(self):
            vars(lineup)["_newest"] = self._newest
        return lineup

    @cached_property
    def live(self) -> dict[str, FeatureArtifact]:
        """The newest version of each feature, by name and in the order of names."""
        return {outline.name: self.features[outline.label] for outline in self._newest}

    @cached_property
    def _newest(self) -> list[Outline]:
        newest: dict[str, Outline] = {}
        for outline in [feature.outline for feature in self.features.values()]:
            if newest.setdefault(outline.name, outline).version < outline.version:
                newest[outline.name] = outline
        return [newest[name] for name in sorted(newest)]

    def topics_in_tie_order(self) -> list[str]:
        """Tables come first, so that an event sees a row of its own instant."""
        return sorted(self.sources, key=lambda topic: (self.sources[topic].key is None, topic))

    def features_of(self, model: ModelArtifact) -> list[FeatureArtifact]:
        """In column order. Raises InvalidArtifact if the model lists one that its trigger cannot serve."""
        return [self.features[outline.label] for outline in self.outlines_of(model)]

    def outlines_of(self, model: ModelArtifact) -> list[Outline]:
        """As `features_of`."""
        if id(model) not in self._outlines_by_model:
            self._outlines_by_model[id(model)] = model, self._find_outlines(model)
        return self._outlines_by_model[id(model)][1]

    @cached_property
    def _outlines_by_model(self) -> dict[int, tuple[ModelArtifact, list[Outline]]]:
        """By identity, since hashing a wide model is slow. It holds the model, so that its id stays its own."""
        return {}

    def _find_outlines(self, model: ModelArtifact) -> list[Outline]:
        try:
            outlines = self._newest if model.features is None else [self.features[p].outline for p in model.features]
        except KeyError as missing:
            raise InvalidArtifact(f"it pins {missing.args[0]}, which is not released") from None
        problems = {
            demands: problem
            for demands in {outline.demands for outline in outlines}
            for reads in reversed(demands.reads)
            if (problem := _unservable(reads, self.sources[model.on], model.each))
        }
        if problems and model.features is not None:
            unserved = next(outline for outline in outlines if outline.demands in problems)
            raise InvalidArtifact(f"its feature {unserved.name} {problems[unserved.demands]}")
        outlines = [outline for outline in outlines if outline.demands not in problems]
        if sum([len(outline.demands.reads) for outline in outlines]) > MAX_MODEL_WIDTH:
            raise InvalidArtifact(f"it has over {MAX_MODEL_WIDTH:,} columns; list fewer features")
        return outlines

    def topics_of(self, model: ModelArtifact) -> set[str]:
        """Those that it or its features read."""
        demanded = {outline.demands for outline in self.outlines_of(model)}
        return {model.on} | {spec.topic for demands in demanded for spec in demands.sources}

    def layout(self, model: ModelArtifact) -> Layout:
        outlines = self.outlines_of(model)
        return Layout(
            model=model.name,
            model_version=model.version,
            names=tuple(chain.from_iterable([outline.columns for outline in outlines])),
            features=tuple([outline.label for outline in outlines]),
            format=model.format,
            key=model.key,
            each=model.each,
            carry=tuple((path, model.source.fields[path]) for path in model.carry),
        )

    def only(self, model_name: str) -> "Lineup":
        """One model and what it reads."""
        if model_name not in self.models:
            raise InvalidArtifact(f"no model {model_name!r}; {choose_from(model_name, self.models)}")
        model = self.models[model_name]
        sources = {topic: self.sources[topic] for topic in sorted(self.topics_of(model))}
        return Lineup({feature.label: feature for feature in self.features_of(model)}, {model_name: model}, sources)


def trigger_path(name: str, spec: SourceSpec, each: str | None) -> str | None:
    """The trigger's field of this name. An item's own field comes before the event's."""
    return next((path for path in (f"{each}[].{name}", name) if path in spec.fields), None)


def _unservable(reads: Iterable[Read], spec: SourceSpec, each: str | None) -> str | None:
    for read in sorted(reads, key=str):
        if read.topic is None:
            path = trigger_path(read.path, spec, each)
            if path is None or spec.fields[path] != read.type:
                return (
                    f"is looked up by the {read.type} field {read.path!r}, which {spec.topic!r} lacks; "
                    f"declare it, or map it with by({read.path}=...)"
                )
        elif read.topic != spec.topic:
            what = "the event" if read.path == TIME else repr(read.path)
            return f"reads {what} of {read.topic!r}, but the model is on {spec.topic!r}; use a window over it"
        elif list_of(read.path) not in (None, each):
            return f"reads the items of {list_of(read.path)!r}; name that list in the model's each="
    return None


def register(sources: dict[str, SourceSpec], declared: Iterable[SourceSpec]) -> None:
    """Adds all of the declarations, or raises InvalidArtifact and adds none."""
    sources |= {s.topic: sources[s.topic].merged_with(s) if s.topic in sources else s for s in declared}
