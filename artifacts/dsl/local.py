"""The features and models of some definition files, put together with no catalogue."""

from collections.abc import Mapping

from f3.artifacts.catalogue.artifact import FeatureArtifact, ModelArtifact, pinned_name
from f3.artifacts.catalogue.feature_set import FeatureSet, register
from f3.artifacts.dsl.loading import Compiled, Problem
from f3.artifacts.errors import InvalidArtifact
from f3.artifacts.graph.schema import SourceSpec


def local_feature_set(compiled: Compiled) -> tuple[FeatureSet, list[Problem]]:
    """Serves files without a catalogue. Returns what fits together, and the problems of the rest."""
    problems = list(compiled.problems)
    sources: dict[str, SourceSpec] = {}
    features: dict[str, FeatureArtifact] = {}
    models: dict[str, ModelArtifact] = {}
    feature_set = FeatureSet(features, models, sources)
    failed = {problem.name: problem for problem in problems}
    for name, artifact in (compiled.features | compiled.models).items():
        try:
            register(sources, compiled.declared[name])
            if isinstance(artifact, FeatureArtifact):
                features[artifact.label] = artifact
            else:
                models[name] = _pinned_locally(artifact, feature_set, failed)
        except InvalidArtifact as error:
            problems.append(Problem(name, compiled.places[name], str(error), isinstance(error, _Unresolved)))
            failed[name] = problems[-1]
    return FeatureSet(features, models, sources), problems  # Anew, since the other remembers what it was asked.


class _Unresolved(InvalidArtifact):
    """The model may be sound, but it reads a feature that only the catalogue has."""


def _pinned_locally(
    model: ModelArtifact, feature_set: FeatureSet, failed: Mapping[str | None, Problem]
) -> ModelArtifact:
    labels, foreign = [], []
    for pin in model.features or ():
        name, content = pinned_name(pin), pin.partition("#")[2]
        if "@" not in pin and name in failed:
            raise InvalidArtifact(f"its feature {name} failed ({failed[name].place}: {failed[name].message})")
        if "@" in pin or name not in feature_set.live or not feature_set.live[name].digest.startswith(content):
            foreign.append(pin)
        else:
            labels.append(feature_set.live[name].label)
    # Not through `revised`: no released model may pin version 0.
    pinned = model if model.features is None else model.model_copy(update={"features": tuple(labels)})
    feature_set.signatures_of(pinned)
    if foreign:
        raise _Unresolved(
            f"its feature {foreign[0]} is not in these files; add the file that defines it, or use the published model"
        )
    return pinned
