"""A feature whose window reaches into events that are gone is null, never a low number."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from f3.planner.compile.terms import Reach, Term
from f3.planner.opcodes import NEVER

FOR_EVER_US = 2**58 - 1  # The end of a gap that has none yet.


@dataclass(frozen=True, slots=True)
class Gaps:
    """The latest event time of a source that is missing altogether, and the same for single fields."""

    trimmed_until_us: int = -NEVER
    missing_until_us: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class HistoryNeed:
    """Equal ones are mostly one object, which is quick to hash."""

    topic: str
    paths: frozenset[str]
    reach: Reach | None  # None for a table, whose latest rows outlive trimming and expiry.

    def warm_from_us(self, gaps: Gaps) -> int:
        """The first trigger time whose window starts after the gaps."""
        if self.reach is None:
            return FOR_EVER_US if gaps.trimmed_until_us == FOR_EVER_US else -NEVER
        until = max([gaps.trimmed_until_us, *(gaps.missing_until_us.get(path, -NEVER) for path in self.paths)])
        step = self.reach.hop_us or 1
        return -NEVER if until == -NEVER else (until // step + 1) * step + self.reach.far_us


_shared_need = lru_cache(maxsize=1 << 14)(HistoryNeed)


@lru_cache(maxsize=1 << 17)
def _need(answer: Term) -> HistoryNeed:
    store, reach = answer.inputs[0].params
    operands = [*answer.inputs[1:], *([store.only] if store.only else [])]
    paths = {leaf.params.path for operand in operands for leaf in operand.leaves} | {path for path, _ in store.keys}
    return _shared_need(store.topic, frozenset(paths), None if store.kind == "table" else reach)


def needs_of(columns: Sequence[Term]) -> dict[HistoryNeed, list[int]]:
    needs: defaultdict[HistoryNeed, list[int]] = defaultdict(list)
    for index, column in enumerate(columns):
        for answer in column.reads:
            needs[_need(answer)].append(index)
    return dict(needs)


def warm_from(needs: Mapping[HistoryNeed, list[int]], width: int, gaps: Mapping[str, Gaps]) -> np.ndarray:
    """For each column, the first trigger time at which it has a value."""
    times = np.full(width, -NEVER)
    for need, columns in needs.items():
        if need.topic in gaps and (time := need.warm_from_us(gaps[need.topic])) > -NEVER:
            times[columns] = np.maximum(times[columns], time)
    return times


def exact_reaches(needs: Mapping[HistoryNeed, list[int]], width: int) -> dict[str, np.ndarray]:
    """By topic and then column: how far back the column alone keeps single events. NEVER if it reads none.

    It is its shortest window's length. A table's rows replace each other, and a hop's are folded, at once.
    """
    reaches: dict[str, np.ndarray] = {}
    for need, columns in needs.items():
        own = reaches.setdefault(need.topic, np.full(width, NEVER))
        own[columns] = np.minimum(own[columns], need.reach.far_us if need.reach and not need.reach.hop_us else 0)
    return reaches
