"""Decides what a request would change, and which checks on real events that calls for. Needs no broker."""

from dataclasses import dataclass, field
from functools import cached_property

from f3.artifacts.catalogue.artifact import Artifact, FeatureArtifact, ModelArtifact, pinned_name
from f3.artifacts.catalogue.feature_set import FeatureSet
from f3.artifacts.errors import InvalidArtifact
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.releases.records import Request
from f3.processor.releases.review.live_catalogue import LiveCatalogue
from f3.processor.releases.review.pins import choose_pins
from f3.processor.releases.review.registering import Registrar


@dataclass(frozen=True)
class Trial:
    artifact: Artifact
    sources: tuple[SourceSpec, ...]  # As they would be registered.
    may_be_absent: frozenset[str] = frozenset()  # Field paths.


@dataclass(frozen=True)
class TrialResult:
    refusal: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """Two computations of one column, as a model's trigger sees them."""

    model: ModelArtifact
    before: FeatureArtifact
    after: FeatureArtifact
    sources: tuple[SourceSpec, ...]

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for comparisons that would give the same figures."""
        model = self.model
        return (model.on, model.where, model.each, self.before.name, self.before.graph, self.after.graph)


@dataclass
class Review:
    artifact: Artifact | None  # With its pins chosen. None if that is what is live already.
    sources: dict[str, SourceSpec]  # The registration of its topics afterwards.
    registrations: list[SourceSpec]  # Those that this changes.
    features: list[FeatureArtifact] = field(default_factory=list)  # What is served because of it.
    needs_trial: bool = False
    may_be_absent: frozenset[str] = frozenset()  # Fields that its trial need not find.
    dropped: list[str] = field(default_factory=list)  # Features that a live model would no longer read.
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Reviewer:
    """Answers for one state of the catalogue."""

    def __init__(self, serving: LiveCatalogue) -> None:
        self._serving = serving
        self._registrar = Registrar(serving)

    def review(self, request: Request, declared: tuple[SourceSpec, ...]) -> Review:
        """Raises InvalidArtifact to reject it, or Missing to have it wait."""
        draft = request.artifact
        current = self._serving.current(draft.name)
        if current is not None and current.kind != draft.kind:
            raise InvalidArtifact(f"that is the name of a live {current.kind}; rename this {draft.kind}")
        if isinstance(draft, FeatureArtifact):
            review = self._feature(draft, request, declared)
        else:
            review = self._model(draft, request, declared)
        if review.needs_trial:  # A rare field that the live version reads must not stand in the way of each change.
            read_already = (path for spec in (current.sources if current else ()) for path in spec.fields)
            review.may_be_absent = frozenset([*request.accept_absent, *read_already])
        return review

    def _feature(self, draft: FeatureArtifact, request: Request, declared: tuple[SourceSpec, ...]) -> Review:
        live = self._serving.live.get(draft.name)
        review = self._new_review(draft, (*declared, *draft.sources))
        if live and same_content(live, draft):
            if live.accepts_cold or not request.accept_cold:
                review.artifact = None
            return review
        recomputes = live is None or live.graph != draft.graph
        for older in () if request.revert else reversed(self._serving.versions(draft.name)):
            # A new description on an old computation is as stale as the old file.
            if isinstance(older, FeatureArtifact) and (
                same_content(older, draft) or (live and recomputes and older.graph == draft.graph)
            ):
                self._refuse_as_stale(older)
        review.features = [draft]
        if recomputes:
            review.needs_trial = True
            for model in self._serving.readers(live) if live else ():
                review.comparisons.append(self._comparison(model, live or draft, draft, review))
        return review

    def _model(self, draft: ModelArtifact, request: Request, declared: tuple[SourceSpec, ...]) -> Review:
        serving, live = self._serving, self._serving.models.get(draft.name)
        pins = choose_pins(draft, serving, request.upgrade, request.revert, request.accept_cold)
        model = draft if draft.features is None else draft.revised(features=tuple(f.label for f in pins.features))
        revived = {f.label: f for f in pins.features if f.label not in serving.features}
        revived_sources = dict.fromkeys(spec for feature in revived.values() for spec in feature.sources)
        review = self._new_review(model, (*declared, *draft.sources, *revived_sources))
        review.notes += pins.notes
        if live and same_content(live, model):
            review.artifact = None
            return review
        if not request.revert:
            self._check_model_is_not_stale(model, live, upgrades=bool(request.upgrade))
        feature_set = FeatureSet(serving.features | revived, {}, serving.sources | review.sources)
        features = feature_set.features_of(model)
        review.features = list(revived.values())
        review.needs_trial = live is None or live.sources != model.sources or bool(revived)
        before = {feature.name: feature for feature in serving.features_of(live)} if live else {}
        review.dropped = sorted(before.keys() - {feature.name for feature in features})
        for after in features:
            if before.get(after.name, after).graph != after.graph:
                review.comparisons.append(self._comparison(model, before[after.name], after, review))
        return review

    def _check_model_is_not_stale(self, model: ModelArtifact, live: ModelArtifact | None, upgrades: bool) -> None:
        # By shape too, since a stale file's pins may have moved on since the version that it made.
        shape = _shape(model)
        reshapes = live is None or _shape(live) != shape
        for older in reversed(self._serving.versions(model.name)):
            if isinstance(older, ModelArtifact) and (
                _shape(older) == shape if reshapes else not upgrades and same_content(older, model)
            ):
                self._refuse_as_stale(older)

    def _refuse_as_stale(self, older: Artifact) -> None:
        name, current = older.name, self._serving.current(older.name)
        way_out = f"or publish with --revert {name} if you mean it"
        if self._serving.is_retired(name):
            raise InvalidArtifact(f"it was retired; remove it from the files, {way_out}")
        if current is None or older.version > current.version:
            return  # That version was set aside, so this is another try.
        release = current.release
        if release and release.restores:
            now = f"{release.by or 'someone'} rolled it back to version {release.restores}"
        else:
            now = f"{(release and release.by) or 'someone'} has since released version {current.version}"
        raise InvalidArtifact(f"it repeats version {older.version}, but {now}; update these files, {way_out}")

    def _new_review(self, artifact: Artifact, declared: tuple[SourceSpec, ...]) -> Review:
        sources = self._registrar.registering(declared)
        return Review(artifact, sources, self._registrar.changes(sources))

    def _comparison(
        self, model: ModelArtifact, before: FeatureArtifact, after: FeatureArtifact, review: Review
    ) -> Comparison:
        topics = sorted({model.on, *(spec.topic for spec in (*before.sources, *after.sources))})
        sources = tuple(review.sources.get(topic) or self._serving.sources[topic] for topic in topics)
        return Comparison(model, before, after, sources)


def same_content(one: Artifact, other: Artifact) -> bool:
    """As comparing their digests, at a tenth of the cost."""
    ours, theirs = one.__dict__, other.__dict__
    fields = type(one).model_fields
    return type(one) is type(other) and all(
        ours[name] == theirs[name] for name in fields if name not in ("version", "release")
    )


def _shape(model: ModelArtifact) -> dict[str, object]:
    """All that its file says, but for the versions of its features."""
    names = model.features and [pinned_name(pin) for pin in model.features]
    return model.model_dump(exclude={"version", "release", "features"}) | {"features": names}
