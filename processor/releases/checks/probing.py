"""Runs features over a sample, away from any worker. Loads the kernels only when there are events."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from f3.artifacts.catalogue.artifact import FeatureArtifact, ModelArtifact
from f3.artifacts.catalogue.feature_set import FeatureSet
from f3.artifacts.errors import F3Error
from f3.artifacts.graph.checking import make_node
from f3.artifacts.graph.nodes import Node
from f3.artifacts.graph.schema import TIME, SourceSpec
from f3.planner.batches import Flags
from f3.processor.codecs.decoder import Decoded, Decoder
from f3.processor.codecs.registry import Registry
from f3.processor.kafka.clients import Unreachable
from f3.processor.releases.checks.samples import TopicTails
from f3.processor.settings import Settings

Item = TypeVar("Item")
Result = TypeVar("Result")
Sample = Mapping[SourceSpec, Decoded]
Tables = Mapping[SourceSpec, pa.Table]


def decoded_tails(tails: TopicTails, sources: Iterable[SourceSpec], settings: Settings) -> Sample:
    """Raises F3Error if a topic or its schemas cannot be read."""
    registry, now_us = Registry(settings), time.time_ns() // 1000
    return {
        spec: Decoder(spec, registry).decode([] if spec.is_request else tails.of(spec.topic), now_us)
        for spec in sources
    }


def probe(on: SourceSpec, each: str | None, where: tuple[Node, ...] | None = None) -> ModelArtifact:
    """A model that reads every feature that this trigger can be given."""
    return ModelArtifact.model_construct(name="probe", on=on.topic, each=each, where=where, sources=(on,))


def servable(
    features: Iterable[FeatureArtifact], model: ModelArtifact, sources: Iterable[SourceSpec]
) -> list[FeatureArtifact]:
    by_label = {feature.label: feature for feature in features}
    return FeatureSet(by_label, {}, {spec.topic: spec for spec in sources}).features_of(model)


def values_of(
    features: list[FeatureArtifact], model: ModelArtifact, tables: Tables, triggers: Flags | None = None
) -> Iterator[NDArray[np.float32]]:
    """Blocks of rows, with the features' columns in order. `triggers` limits them to some of the model's events."""
    by_topic = {spec.topic: table for spec, table in tables.items()}
    times = by_topic[model.on][TIME].to_numpy()[slice(None) if triggers is None else triggers]
    if not features or not len(times):
        return
    from f3.processor.task.replay import ROW, run_tables

    by_label = {feature.label: feature for feature in features}
    where = model.where if triggers is None else (_from_time(model, int(times.min())),)
    listing = model.model_copy(update={"features": tuple(by_label), "where": where})
    feature_set = FeatureSet(by_label, {model.name: listing}, {spec.topic: spec for spec in tables})
    for vectors in run_tables(feature_set, by_topic):
        if triggers is None:
            yield vectors.values
        else:
            wanted = triggers[vectors.events[ROW].to_numpy()]
            yield vectors.values[wanted if vectors.counts is None else wanted.repeat(vectors.counts)]


def _from_time(model: ModelArtifact, time_us: int) -> Node:
    """The model's condition, for events from this time on. Earlier ones count, but cost no vector."""
    recent = make_node("le", (make_node("const", (), ("time", time_us)), make_node("event_time", (), (model.on,))))
    return make_node("and", (recent, *model.where)) if model.where else recent


def together(
    items: list[Item], run: Callable[[list[Item]], list[Result]], failed: Callable[[Item, str], Result]
) -> list[Result]:
    """Runs the items in one go. If that fails, halves them until each failure has its own item."""
    try:
        return run(items)
    except Unreachable:
        raise
    except Exception as error:
        if len(items) == 1:
            return [failed(items[0], described(error))]
    middle = len(items) // 2
    return together(items[:middle], run, failed) + together(items[middle:], run, failed)


def described(error: Exception) -> str:
    return str(error) if isinstance(error, F3Error) else f"{type(error).__name__}: {error}"
