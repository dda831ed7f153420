"""Which of a source's events the journal has, and so which windows are whole."""

from collections.abc import Iterable

from f3.artifacts.graph.schema import Record
from f3.planner.compile.history import Gaps
from f3.planner.opcodes import NEVER
from f3.processor.journal.records import Activation, Time


class SeenTimes(Record):
    """The event times that a topic has brought so far."""

    first_us: Time
    latest_us: Time
    missing_until_us: dict[str, Time] = {}  # By field: the latest event that was stored without it.

    def lacking(self, paths: Iterable[str], until_us: int) -> "SeenTimes":
        later = {path: until_us for path in paths if until_us > self.missing_until_us.get(path, -NEVER)}
        return self.model_copy(update={"missing_until_us": self.missing_until_us | later}) if later else self


def gaps_of(topic: str, seen: SeenTimes | None, activation: Activation) -> Gaps:
    """A load moves back the end of a gap that it reaches, or closes one that it spans."""
    loads = [load for load in activation.loads if load.topic == topic]
    first_us = seen.first_us if seen else NEVER
    intact = sorted(
        (load for load in loads if load.first_offset >= activation.first_offset), key=lambda one: -one.until_us
    )

    def mended(until_us: int, path: str | None, since_us: int) -> int:
        for load in intact:
            if load.from_us <= until_us < load.until_us and (path is None or path in load.fields):
                until_us = load.from_us - 1
        return until_us if until_us >= since_us else -NEVER

    missing = {path: mended(until, path, first_us) for path, until in seen.missing_until_us.items()} if seen else {}
    for load in loads:  # Its events have only the fields that were declared when it was made.
        for spec in activation.sources:
            for path in spec.fields.keys() - set(load.fields) if spec.topic == topic else ():
                missing[path] = max(missing.get(path, -NEVER), load.until_us - 1)
    earliest_us = min([first_us, *(load.from_us for load in loads)])
    trimmed = mended(activation.trimmed_until_us.get(topic, -NEVER), None, earliest_us)
    return Gaps(trimmed, {path: until_us for path, until_us in missing.items() if until_us > -NEVER})
