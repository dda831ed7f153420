"""Recent steps, kept so that their vectors can be made again after an abort or for a shard taken over."""

from collections import deque
from dataclasses import replace

from f3.processor.journal.sequencer import Step

MAX_EVENTS_KEPT = 1_000_000


class Recent:
    def __init__(self) -> None:
        self._steps: deque[Step] = deque()
        self.settled: Step | None = None  # The last whole step that no shard still needs, without its events.

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def settle(self, order: int) -> Step | None:
        """Drops the steps that every shard has committed, or that are too many. Returns the last with frontiers."""
        last = None
        while self._steps and (
            self._steps[0].end <= order or self._steps[-1].end - self._steps[0].end > MAX_EVENTS_KEPT
        ):
            step = self._steps.popleft()
            if step.frontiers:
                last = replace(step, batch={}, dead=[])
                self.settled = last if step.end <= order else self.settled
        return last

    def take_back_to(self, order: int) -> list[Step] | None:
        """The steps from the one that holds this order on, or None if it is no longer here."""
        if not self._steps or self._steps[0].start > order:
            return None
        taken: deque[Step] = deque()
        while self._steps and self._steps[-1].end > order:
            taken.appendleft(self._steps.pop())
        return list(taken)
