"""Finds which plans were in force when some vectors were served."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from f3.artifacts.catalogue.feature_set import Lineup
from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.graph.schema import TIME
from f3.planner.batches import Ints
from f3.processor.journal.base import Base
from f3.processor.journal.reading import JournalReader
from f3.processor.journal.records import Load
from f3.processor.journal.sequencer import Step
from f3.processor.progress_callback import Advance
from f3.processor.settings import Settings


@dataclass
class Era:
    """The activations under which a model's values came about in the same way."""

    layout: Layout
    lineup: Lineup  # Of that model alone.
    loads: tuple[Load, ...]
    activations: set[int] = field(default_factory=set)  # Their offsets.


def journal_steps(settings: Settings, base: Base, end: int, advance: Advance) -> Iterator[Step]:
    """From the base, which is used up, to an offset. Advances by offsets."""
    yield base.step()
    with JournalReader(settings, base.sequencer) as reader:
        offset = base.sequencer.offset
        for step in reader.steps_until(end):
            yield step
            advance(base.sequencer.offset - offset)
            offset = base.sequencer.offset
    advance(end - offset)


def find_eras(steps: Iterator[Step], model: str, times: dict[Layout, Ints]) -> list[Era]:
    """Those with one of these layouts, and an event at one of its times."""
    eras: list[Era] = []
    every_time, seen = np.unique(np.concatenate(list(times.values()))), set[int]()
    for step in steps:
        served = step.served
        if served.offset in seen or not any(
            are_among(e.table[TIME].to_numpy(), every_time).any() for e in step.batch.values()
        ):
            continue
        seen.add(served.offset)
        if model not in served.lineup.models:
            continue
        lineup = served.lineup.only(model)
        if (layout := lineup.layout(lineup.models[model])) in times:
            loads = tuple(load for load in served.activation.loads if load.topic in lineup.sources)
            same = (e for e in eras if (e.layout, e.lineup.sources, e.loads) == (layout, lineup.sources, loads))
            if (era := next(same, None)) is None:
                eras.append(era := Era(layout, lineup, loads))
            era.activations.add(served.offset)
    return eras


def are_among(times: Ints, wanted: Ints) -> np.ndarray:
    """`wanted` is sorted and not empty."""
    found: np.ndarray = wanted[np.searchsorted(wanted, times).clip(max=len(wanted) - 1)] == times
    return found
