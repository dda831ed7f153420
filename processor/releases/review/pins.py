"""Chooses the version of each feature that a model is released with."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from f3.artifacts.catalogue.artifact import CONTENT_ID_LENGTH, FeatureArtifact, ModelArtifact, pinned_name
from f3.artifacts.errors import InvalidArtifact
from f3.processor.releases.records import some_of
from f3.processor.releases.review.live_catalogue import LiveCatalogue


class Missing(InvalidArtifact):
    """A model lists features that do not exist yet, so it waits."""

    def __init__(self, pins: list[str]) -> None:
        super().__init__(f"it waits for {some_of(pins)} to be released")
        self.name = pinned_name(pins[0])


@dataclass(frozen=True)
class Pins:
    features: list[FeatureArtifact]
    notes: list[str]


def choose_pins(
    draft: ModelArtifact,
    serving: LiveCatalogue,
    upgrade: Collection[str] = (),
    revert: bool = False,
    accept_cold: Collection[str] = (),
) -> Pins:
    """Raises Missing, or InvalidArtifact if the list can never be met."""
    chooser = _Chooser(draft.name, serving, set(upgrade), revert, set(accept_cold))
    chosen = {pin: chooser.choose(pin) for pin in draft.features or ()}
    if missing := [
        pin if _content_id(pin) else pin.partition("#")[0] for pin, feature in chosen.items() if feature is None
    ]:
        raise Missing(missing)
    notes = []
    if chooser.stand_ins:
        notes.append(f"it reads {some_of(chooser.stand_ins)}, not what these files define")
    if chooser.left:
        notes.append(f"it was moved off {some_of(chooser.left)}, and stays off; --upgrade NAME goes back")
    return Pins([feature for feature in chosen.values() if feature], notes)


def _content_id(pin: str) -> str | None:
    suffix = pin.partition("#")[2]
    return suffix if len(suffix) == CONTENT_ID_LENGTH else None


class _Chooser:
    def __init__(
        self, name: str, serving: LiveCatalogue, upgrade: set[str], revert: bool, accept_cold: set[str]
    ) -> None:
        self._name, self._serving, self._upgrade, self._revert = name, serving, upgrade, revert
        self._accept_cold = accept_cold
        live = serving.models.get(name)
        self._pinned = {pinned_name(pin): serving.features[pin] for pin in (live and live.features) or ()}
        self.stand_ins: list[str] = []
        self.left: list[str] = []

    def choose(self, pin: str) -> FeatureArtifact | None:
        name = pinned_name(pin)
        live, pinned = self._serving.live.get(name), self._pinned.get(name)
        if live is None:
            if name in self._serving.models or name == self._name:
                raise InvalidArtifact(f"it lists {name}, which is a model; list features")
            if self._serving.is_retired(name):
                raise InvalidArtifact(f"it lists {name}, which is retired; drop it, or run f3 rollback {name}")
            return None
        if "@" in pin:
            return next((feature for feature in self._versions(name) if feature.label == pin), None)
        if content_id := _content_id(pin):
            kept = [pinned] if pinned and name not in self._accept_cold else []
            return next((one for one in (*kept, *reversed(self._versions(name))) if one.content_id == content_id), None)
        if name in self._upgrade:
            return live
        if pinned and name in self._accept_cold and live.accepts_cold and live.digest == pinned.digest:
            pinned = live  # The same computation, which workers do not hold back.
        return self._by_content(pin.partition("#")[2], live, pinned) if "#" in pin else pinned or live

    def _by_content(self, digest: str, live: FeatureArtifact, pinned: FeatureArtifact | None) -> FeatureArtifact:
        if pinned and pinned.digest == digest:
            return pinned
        if live.digest == digest:
            if pinned and not self._revert and live.label in self._ever_pinned:
                self.left.append(live.label)  # Or a routine publish would undo the model's rollback.
                return pinned
            return live
        # Older content is fit for a new column, but a stale checkout must not move one that exists.
        older = (feature for feature in reversed(self._versions(live.name)) if feature.digest == digest)
        chosen = pinned or next(older, live)
        if chosen.digest != digest:
            self.stand_ins.append(chosen.label)
        return chosen

    def _versions(self, name: str) -> list[FeatureArtifact]:
        return [version for version in self._serving.versions(name) if isinstance(version, FeatureArtifact)]

    @cached_property
    def _ever_pinned(self) -> set[str]:
        models = [model for model in self._serving.versions(self._name) if isinstance(model, ModelArtifact)]
        return {pin for model in models for pin in model.features or ()}
