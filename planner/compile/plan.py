"""A lineup becomes one flat plan, by a list of passes that need no broker and no clock."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from f3.artifacts.catalogue.artifact import ModelArtifact
from f3.artifacts.catalogue.feature_set import Lineup
from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.catalogue.signature import Outline
from f3.artifacts.gc_pause import collector_paused
from f3.artifacts.graph.schema import SourceSpec, list_of
from f3.planner.compile.column_groups import split_columns
from f3.planner.compile.frames import Frame
from f3.planner.compile.history import Need, needs_of
from f3.planner.compile.lowering import NUMBER, Items, lower, shard_of
from f3.planner.compile.stages import Stage, plan_stages
from f3.planner.compile.store_plans import StorePlan, plan_stores
from f3.planner.compile.terms import StoreKey, Term, answers_of


@dataclass(frozen=True, slots=True)
class Output:
    """One model's share of a pass."""

    layout: Layout
    columns: list[Term]
    answers: set[Term]  # All that they read.
    shard: Term | None  # Decides which worker emits an event's vector. None spreads them evenly.


@dataclass(frozen=True, slots=True)
class Pass:
    """Computes the models that the same events trigger, side by side in one matrix."""

    topic: str
    each: str | None
    where: Term | None  # Which events trigger it.
    outputs: list[Output]
    strands: list[list[Stage]]  # Each has a stage for the events and, with `each`, one for their items.
    needs: dict[Need, list[int]]  # The columns that depend on each stretch of history.

    @property
    def width(self) -> int:
        return sum(len(output.columns) for output in self.outputs)

    @property
    def stages(self) -> list[Stage]:
        return list(chain(*self.strands))


@dataclass(frozen=True, slots=True)
class Plan:
    sources: dict[str, SourceSpec]
    stores: dict[StoreKey, StorePlan]
    intakes: dict[str, Frame]  # By topic: what is computed for every event, trigger or not.
    passes: list[Pass]
    shard_key: str | None

    @property
    def layouts(self) -> list[Layout]:
        return [output.layout for one in self.passes for output in one.outputs]

    def retention_us(self, topic: str) -> int:
        """How far behind the frontier an event of this source can still change a value."""
        reaches = (s.retention_us for key, s in self.stores.items() if key.topic == topic and key.kind != "table")
        return max(reaches, default=self.sources[topic].grace_us)

    def lacks(self, following: "Plan") -> list[StoreKey]:
        """The stores that would have to be filled from history before the following plan could take over."""
        return [key for key, s in following.stores.items() if key not in self.stores or not self.stores[key].covers(s)]

    def state_only(self, keys: Iterable[StoreKey], topics: Iterable[str]) -> "Plan":
        """A plan that fills these stores, which are of these topics, and emits nothing."""
        stores = {key: self.stores[key] for key in keys}
        sources = {topic: self.sources[topic] for topic in topics}
        return Plan(sources, stores, _plan_intakes(sources, stores, []), [], self.shard_key)


@collector_paused()
def build_plan(lineup: Lineup, shard_key: str | None = None, previous: Plan | None = None, strands: int = 1) -> Plan:
    """`previous` only makes the plan quicker to switch to, and `strands` quicker to run; neither changes a value.

    A plan of one pass gets up to that many strands, and then gives its vectors column by column.
    """
    triggers: dict[tuple[str, str | None, Term | None], list[Output]] = {}
    for name in sorted(lineup.models):
        model = lineup.models[name]
        trigger = model.on, model.each, lower(model.where[0]) if model.where else None
        triggers.setdefault(trigger, []).append(_plan_output(lineup, model, shard_key))
    served: dict[str, set[Term]] = {}
    for (topic, _, _), outputs in triggers.items():
        served.setdefault(topic, set()).update(*(output.answers for output in outputs))
    standing_by = answers_of(_standing_by(lineup))
    stores = plan_stores(served, standing_by, lineup.sources, shard_key, previous.stores if previous else {})
    strands = strands if len(triggers) == 1 else 1
    passes = [_plan_pass(*trigger, outputs, stores, strands) for trigger, outputs in triggers.items()]
    sources = dict(sorted(lineup.sources.items()))
    return Plan(sources, stores, _plan_intakes(sources, stores, passes), passes, shard_key)


@lru_cache(maxsize=1 << 17)
def _columns_of(feature: Outline, items: Items | None) -> list[Term]:
    return [lower(node, NUMBER, items) for node in feature.graph]


def _standing_by(lineup: Lineup) -> list[Term]:
    """The columns of features that no model reads, or only over a list."""
    read = {o.label for model in lineup.models.values() if not model.each for o in lineup.outlines_of(model)}
    return [c for label in lineup.features.keys() - read for c in _columns_of(lineup.features[label].outline, None)]


def _plan_output(lineup: Lineup, model: ModelArtifact, shard_key: str | None) -> Output:
    spec = lineup.sources[model.on]
    items = model.each and Items(model.each, frozenset(path for path in spec.fields if list_of(path) == model.each))
    columns = list(chain.from_iterable([_columns_of(feature, items or None) for feature in lineup.outlines_of(model)]))
    # By the model's key, so that one worker writes a key's vectors, in order.
    shard = shard_of(spec, [shard_key]) or shard_of(spec, model.key)
    return Output(lineup.layout(model), columns, answers_of(columns), shard)


def _plan_pass(
    topic: str,
    each: str | None,
    where: Term | None,
    outputs: list[Output],
    stores: dict[StoreKey, StorePlan],
    most_strands: int,
) -> Pass:
    columns = [column for output in outputs for column in output.columns]
    answers = set[Term]().union(*(output.answers for output in outputs))
    shares = split_columns(columns, most_strands)
    strands = [
        plan_stages(share, answers if len(shares) == 1 else answers_of(share.values()), each is not None, stores)
        for share in shares
    ]
    return Pass(topic, each, where, outputs, strands, needs_of(columns))


def _plan_intakes(
    sources: dict[str, SourceSpec], stores: dict[StoreKey, StorePlan], passes: list[Pass]
) -> dict[str, Frame]:
    wanted: dict[str, list[Term | None]] = {topic: [] for topic in sources}
    for key, store in stores.items():
        wanted[key.topic] += [store.key, key.only, store.shard, *store.columns]
    for one in passes:
        wanted[one.topic] += [term for stages in one.strands for term in stages[0].frame.given]
        wanted[one.topic] += [one.where, *(output.shard for output in one.outputs)]
    return {topic: Frame([term for term in terms if term is not None]) for topic, terms in wanted.items()}
