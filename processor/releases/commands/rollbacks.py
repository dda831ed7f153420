"""`f3 rollback` and `f3 retire`. Each skips the queue and writes new versions, so compaction loses nothing."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from f3.artifacts.catalogue.artifact import Artifact, FeatureArtifact, ModelArtifact, Release
from f3.artifacts.catalogue.catalogue import key_of, record_of
from f3.artifacts.catalogue.feature_set import FeatureSet
from f3.artifacts.errors import F3Error, InvalidArtifact, choose_from
from f3.artifacts.gc_pause import gc_paused
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.clock import now_ms
from f3.processor.kafka.topics import MissingTopic
from f3.processor.releases.queue.catalogue_writer import CatalogueWriter
from f3.processor.releases.records import KeyValue, Verdict, author, some_of
from f3.processor.releases.review.live_catalogue import LiveCatalogue
from f3.processor.releases.review.pins import choose_pins
from f3.processor.releases.review.registering import Registrar
from f3.processor.releases.review.review import same_content
from f3.processor.settings import Settings


@dataclass
class Change:
    artifacts: list[Artifact] = field(default_factory=list)  # The name's new version, then the models that moved.
    registrations: list[SourceSpec] = field(default_factory=list)
    unmoved: list[str] = field(default_factory=list)  # Models that still pin another computation.
    withdrawn: int = 0  # Requests for the name that were still queued.
    offset: int = 0  # A worker that has read the artifact topic up to here has it all.


def rollback(settings: Settings, name: str, to: int | None = None, accept_cold: bool = False) -> Change:
    """Makes an earlier version live again: by default, the one before. Does not wait for workers."""

    def decide(writer: CatalogueWriter) -> Change:
        serving = writer.serving
        target = _target(serving, name, to, accept_cold)
        if accept_cold and isinstance(target, ModelArtifact):
            raise F3Error(f"--accept-cold is for features, and {name} is a model; roll it back without")
        release = Release(at_ms=now_ms(), by=author(), restores=target.version, accepts_cold=accept_cold)
        restored = target.revised(version=serving.catalogue.next_version(name), release=release)
        try:
            if isinstance(restored, FeatureArtifact):
                return _restore_feature(serving, restored, settings)
            return _restore_model(serving, restored)
        except InvalidArtifact as error:
            raise F3Error(f"cannot go back to {target.label}: {error}") from None

    return _commit(settings, name, "f3 rollback", decide)


def retire(settings: Settings, name: str) -> Change:
    """Stops serving a name, and clears its queued requests and its rejection. Does not wait for workers."""

    def decide(writer: CatalogueWriter) -> Change:
        serving = writer.serving
        if users := sorted(model.name for model in serving.pinning(name)):
            raise F3Error(f"{name} is in use by {some_of(users, 20)}; publish each without it, or retire it, first")
        if last := serving.catalogue.latest(name):
            release = Release(at_ms=now_ms(), by=author(), retires=True)
            return Change([last.revised(version=serving.catalogue.next_version(name), release=release)])
        if writer.queue.verdict(name) or any(ticket.name == name for ticket in writer.queue.tickets.values()):
            return Change()
        if serving.is_retired(name):
            raise F3Error(f"{name} is retired already; f3 rollback {name} brings it back")
        raise unknown_name(name, serving.catalogue.versions)

    return _commit(settings, name, "f3 retire", decide)


def unknown_name(name: str, known: Iterable[str]) -> F3Error:
    if "@" in name:
        return F3Error(f"{name!r} names a version; leave out the @, and for a rollback give the version with --to")
    return F3Error(f"nothing called {name!r} was ever released; {choose_from(name, known)}")


def _commit(settings: Settings, name: str, command: str, decide: Callable[[CatalogueWriter], Change]) -> Change:
    try:
        writer = CatalogueWriter(settings)
    except MissingTopic:
        raise F3Error(
            f"nothing was ever published in the namespace {settings.namespace!r}; check F3_NAMESPACE"
        ) from None
    with writer, gc_paused():
        writer.hold()
        while True:
            change = decide(writer)
            queue: list[KeyValue] = []
            # Or a publish that was made before this would land after it, and undo it.
            for ticket in (ticket for ticket in writer.queue.tickets.values() if ticket.name == name):
                reason = f"{author()} withdrew it with {command}"
                queue += ticket.records_of(
                    Verdict(name=name, submission=ticket.submission, outcome="rejected", reason=reason)
                )
                change.withdrawn += 1
            records = [record_of(entry) for entry in (*change.registrations, *change.artifacts)]
            committed = writer.commit(records, [*queue, (f"verdict/{name}", None)])
            if not committed:
                writer.hold()
            if committed or _was_written(writer, change):
                change.offset = max((writer.artifacts.offsets[key_of(one)] + 1 for one in change.artifacts), default=0)
                return change


def _was_written(writer: CatalogueWriter, change: Change) -> bool:
    """A commit can succeed and its answer be lost. Deciding again would then go back twice."""
    versions = writer.artifacts.catalogue.versions
    found = ((one, versions.get(one.name, {}).get(one.version)) for one in change.artifacts)
    return any(written and written.release == one.release for one, written in found)


def _target(serving: LiveCatalogue, name: str, to: int | None, accept_cold: bool) -> Artifact:
    versions = {version.version: version for version in serving.versions(name)}
    if not versions:
        raise unknown_name(name, serving.catalogue.versions)
    current = serving.current(name)
    if to is None:
        # Going back twice must not return to what the first rollback undid.
        origin = current
        while origin and origin.release and (origin.release.restores or origin.version) < origin.version:
            origin = versions.get(origin.release.restores or 0)
        earlier = [number for number in versions if origin is None or number < origin.version]
        if current:  # Nor to what a rollback of one of a model's features undid.
            earlier = [number for number in earlier if not _pins_what_was_undone(serving, versions[number])]
        if current and current.accepts_cold:  # Nor to the version that it repeats.
            earlier = [number for number in earlier if not same_content(current, versions[number])]
        to = max(earlier, default=None)
        if to is None:
            way_out = "name one with --to, or use f3 retire" if len(versions) > 1 else "f3 retire stops serving it"
            raise F3Error(f"{name} has no earlier version; {way_out}")
    if to not in versions:
        raise F3Error(f"{name} has no version {to} to go back to; see f3 history {name}")
    if current and current.kind != versions[to].kind:
        raise F3Error(f"{name} is a {current.kind} now, and version {to} was not; see f3 history {name}")
    if current and same_content(current, versions[to]) and (current.accepts_cold or not accept_cold):
        raise F3Error(f"version {current.version} of {name} is live, and equals version {to}; see f3 history {name}")
    return versions[to]


def _pins_what_was_undone(serving: LiveCatalogue, artifact: Artifact) -> bool:
    for pin in artifact.features or () if isinstance(artifact, ModelArtifact) else ():
        name, _, number = pin.partition("@")
        live = serving.live.get(name)
        if live and live.release and (live.release.restores or live.version) < int(number) < live.version:
            return True
    return False


def _restore_feature(serving: LiveCatalogue, restored: FeatureArtifact, settings: Settings) -> Change:
    registrar = Registrar(serving)
    sources = registrar.registering(restored.sources)
    change = Change([restored], registrar.changes(sources))
    undone = serving.live.get(restored.name)
    if undone is None:
        serving.admit([record_of(restored)], [restored], settings, {})
        return change
    serving.check_size([restored])
    feature_set = FeatureSet(serving.features | {restored.label: restored}, {}, serving.sources | sources)
    alike = {version.label for version in serving.versions(restored.name) if same_content(version, restored)}
    for model in serving.pinning(restored.name):
        pins = model.features or ()
        if undone.label in pins and _once_pinned(serving, model, alike):
            moved = model.revised(
                version=serving.catalogue.next_version(model.name),
                features=tuple(restored.label if pin == undone.label else pin for pin in pins),
                release=Release(at_ms=now_ms(), by=author()),
            )
            with suppress(InvalidArtifact):
                feature_set.features_of(moved)
                change.artifacts.append(moved)
                continue
        if next(f for f in feature_set.features_of(model) if f.name == restored.name).graph != restored.graph:
            change.unmoved.append(model.name)
    return change


def _once_pinned(serving: LiveCatalogue, model: ModelArtifact, labels: set[str]) -> bool:
    versions = serving.versions(model.name)
    return any(isinstance(one, ModelArtifact) and not labels.isdisjoint(one.features or ()) for one in versions)


def _restore_model(serving: LiveCatalogue, restored: ModelArtifact) -> Change:
    pinned = {feature.label: feature for feature in choose_pins(restored, serving).features}
    registrar = Registrar(serving)
    specs = dict.fromkeys(spec for artifact in (restored, *pinned.values()) for spec in artifact.sources)
    sources = registrar.registering(specs)
    FeatureSet(serving.features | pinned, {}, serving.sources | sources).features_of(restored)
    serving.check_size([restored, *(feature for feature in pinned.values() if feature.label not in serving.features)])
    return Change([restored], registrar.changes(sources))
