"""How much of a feature's windows a deployment's history covers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from f3.artifacts.catalogue.artifact import FeatureArtifact
from f3.artifacts.graph.aggregates import AGGREGATES
from f3.artifacts.graph.nodes import Node, inputs_first
from f3.planner.compile.history import Gaps, HistoryNeed
from f3.planner.compile.terms import Reach
from f3.planner.opcodes import NEVER
from f3.processor.reports import SourceCoverage


@dataclass(frozen=True, slots=True)
class Covered:
    topic: str
    window_us: int  # How far back it reaches.
    share: float  # Of that, how much history there is.
    null_for_us: int  # Until so much more event time has passed, it reaches into events that are gone.
    whole_from_us: int | None = None  # The event time at which that ends.


class Coverage:
    def __init__(self, sources: Mapping[str, SourceCoverage]) -> None:
        self._sources = sources
        self._by_node: dict[str, Covered] = {}

    def of(self, feature: FeatureArtifact) -> set[Covered]:
        return {self._of(node) for node in inputs_first(feature.graph) if node.op in AGGREGATES}

    def _of(self, aggregate: Node) -> Covered:
        if aggregate.id not in self._by_node:
            window, *operands = aggregate.inputs
            self._by_node[aggregate.id] = self._measure(window, operands)
        return self._by_node[aggregate.id]

    def _measure(self, window: Node, operands: Iterable[Node]) -> Covered:
        params = window.params
        topic, keys, delay_us, hop_us = params.topic, params.keys, params.delay, params.hop
        reach, seen = reach_us(window), self._sources.get(topic)
        if seen is None or seen.first_us is None or seen.latest_us is None or seen.is_unknown:
            return Covered(topic, reach, 0.0, 0)
        paths = frozenset([*(path for path, _ in keys), *(read.path for node in operands for read in node.reads)])
        gaps = Gaps(-NEVER if seen.trimmed_until_us is None else seen.trimmed_until_us, seen.missing_until_us)
        warm_from_us = HistoryNeed(topic, paths, Reach(reach, delay_us, hop_us)).warm_from_us(gaps)
        known_from_us = max(seen.first_us, warm_from_us - reach)
        share = min(1.0, max(0.0, (seen.latest_us - known_from_us) / reach))
        null_for_us = max(0, warm_from_us - seen.latest_us)
        return Covered(topic, reach, share, null_for_us, warm_from_us if null_for_us else None)


def reach_us(window: Node) -> int:
    return int(window.params.width + window.params.delay)
