"""Trims the journal at intervals."""

import logging
from collections.abc import Callable

from f3.artifacts.durations import parse_duration
from f3.artifacts.errors import F3Error
from f3.planner.compile.plan import Plan
from f3.processor import metrics
from f3.processor.journal.micro_batch import MicroBatch
from f3.processor.journal.trimming import trim
from f3.processor.settings import Settings
from f3.processor.task.progress import Progress
from f3.processor.threads import Background
from f3.processor.worker.rollout.rollout import Rollout

FIRST_TRIM_SECONDS = 120.0

log = logging.getLogger("f3.worker")


class Trimmer(Background):
    """Only the owner of shard 0 trims, though two at once would do no harm."""

    def __init__(self, settings: Settings, progress: Callable[[], Progress], rollout: Rollout) -> None:
        super().__init__()
        self._settings, self._progress, self._rollout = settings, progress, rollout

    def _run(self) -> None:
        pause = min(self._settings.trim_every_seconds, FIRST_TRIM_SECONDS)
        while not self._stopping.wait(pause):
            progress, pause = self._progress(), self._settings.trim_every_seconds
            if progress.owned[0] and progress.state_spec and (settled := progress.settled):
                kept_from_us = self._kept_from_us(progress.state_spec.plan, settled)
                tables = [topic for topic, spec in settled.served.sources.items() if spec.key]
                try:
                    trim(self._settings, kept_from_us, settled.offset, progress.loads, self._stopping.is_set, tables)
                    metrics.TRIM_FAILING.set(False)
                except F3Error as error:
                    metrics.TRIM_FAILING.set(True)
                    log.warning("could not trim the journal: %s", error)
            elif not progress.owned[0]:
                metrics.TRIM_FAILING.set(False)

    def _kept_from_us(self, serving: Plan, settled: MicroBatch) -> dict[str, int]:
        """The earliest time to keep of each topic. It follows the slowest shard, which may still need the events."""
        plans = [plan for plan in (serving, self._rollout.wanted_plan) if plan]
        kept_from = {}
        for topic, expiry_us in settled.expiry_us.items():
            if topic not in settled.served.ingested:  # Its own time has stopped.
                expiry_us = max(settled.expiry_us.values())
            # A duplicate of an event at a window's start can lie one grace before it.
            reaches = (
                plan.retention_us(topic) + plan.sources[topic].grace_us for plan in plans if topic in plan.sources
            )
            kept_from[topic] = expiry_us - max([parse_duration(self._settings.history), *reaches])
        return kept_from
