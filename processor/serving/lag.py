"""How far a server is behind the source topics, whether it, the workers or Kafka are the cause."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from confluent_kafka.admin import OffsetSpec

from f3.artifacts.errors import F3Error
from f3.planner.compile.history import FOR_EVER_US
from f3.processor.kafka import clients
from f3.processor.kafka.offsets import REQUEST_SECONDS, find_offsets, list_offsets
from f3.processor.kafka.topics import Topics
from f3.processor.settings import Settings
from f3.processor.task.progress import Progress
from f3.processor.threads import Background

LOOK_SECONDS = 0.5
MAX_LOOKS = 1000


class _Look(NamedTuple):
    at: float
    models: list[str]  # Those of the plan whose sources it was for.
    journal_end: int
    ends: dict[tuple[str, int], int]  # By topic and partition.


class LagMonitor(Background):
    """Looks up where the topics end. The lag is the age of the oldest look that the state has yet to reach."""

    def __init__(self, settings: Settings, progress: Callable[[], Progress]) -> None:
        super().__init__()
        self._settings, self._progress = settings, progress
        self._looks: deque[_Look] = deque()
        self._next_look_at = time.monotonic()
        self.caught_up: frozenset[str] | None = None  # The models that have ever been level with their sources.

    @property
    def seconds(self) -> float:
        try:
            since = self._looks[0].at
        except IndexError:
            since = self._next_look_at  # It lies in the past while Kafka does not answer.
        return max(time.monotonic() - since, 0.0)

    def note(self, progress: Progress) -> None:
        """The state has everything up to here. For the one thread that changes it."""
        while self._looks and self._looks[0].journal_end <= progress.offset:
            ends = self._looks[0].ends
            if any(progress.next_offset(*place) < ends[place] for place in _partitions(progress) if place in ends):
                return
            self.caught_up = (self.caught_up or frozenset()).union(self._looks.popleft().models)

    def _run(self) -> None:
        admin, journal = clients.admin(self._settings), Topics(self._settings).journal
        while not self._stopping.is_set():
            at, progress = time.monotonic(), self._progress()
            if not (progress.caught_up and progress.state_spec):
                self._stopping.wait(0.02)
                continue
            try:
                # A server need not be allowed to see the sources, so those that give an error are left out.
                ends = list_offsets(admin, _partitions(progress), OffsetSpec.latest(), REQUEST_SECONDS, committed=True)
                end = find_offsets(admin, self._settings, journal, [0], OffsetSpec.latest())[0]
                models = [layout.model for layout in progress.state_spec.plan.layouts]
                look = _Look(at, models, end, ends.found)
            except F3Error:
                self._stopping.wait(LOOK_SECONDS)
                continue
            if len(self._looks) < MAX_LOOKS:
                self._looks.append(look)
            self._next_look_at = time.monotonic() + LOOK_SECONDS
            self._stopping.wait(LOOK_SECONDS)


def _partitions(progress: Progress) -> list[tuple[str, int]]:
    """Those of the plan's sources. One that workers cannot read gives nulls, and so holds nothing up."""
    gaps = progress.gaps(progress.served.activation)
    return [
        (topic, partition)
        for topic in (progress.state_spec.plan.sources if progress.state_spec else ())
        if topic in progress.served.ingested and gaps[topic].trimmed_until_us != FOR_EVER_US
        for partition in range(len(progress.inputs_of.get(topic, ())))
    ]
