"""What must exist in Kafka before a model's first vector: its topic and its layout."""

import logging
from collections.abc import Iterable

from confluent_kafka import Producer

from f3.artifacts.errors import F3Error
from f3.planner.compile.plan import Plan
from f3.processor.catalogue.layouts import write_layouts
from f3.processor.kafka.clients import Unreachable
from f3.processor.kafka.topics import Topics
from f3.processor.settings import Settings

log = logging.getLogger("f3.worker")


class VectorTopics:
    def __init__(self, settings: Settings, producer: Producer) -> None:
        self._settings, self._topics, self._producer = settings, Topics(settings), producer
        self._layouts_written: set[int] = set()
        self.partitions: dict[str, int] = {}  # By topic.
        self.refused: set[str] = set()  # Models whose topics cannot be used.

    def prepare(self, plan: Plan) -> None:
        """From any thread. Raises F3Error."""
        for layout in plan.layouts:
            self._ensure_topic(layout.model)
        if unwritten := [layout for layout in plan.layouts if layout.id not in self._layouts_written]:
            write_layouts(self._producer, self._settings, unwritten)
            self._layouts_written.update(layout.id for layout in unwritten)

    def try_topics(self, models: Iterable[str]) -> None:
        """Brings `refused` up to date. Raises Unreachable."""
        refused = set()
        for model in models:
            try:
                self._ensure_topic(model)
            except Unreachable:
                raise
            except F3Error as error:
                refused.add(model)
                if model not in self.refused:
                    log.error("cannot serve model %r yet: %s", model, error)
        self.refused = refused

    def _ensure_topic(self, model: str) -> None:
        if (topic := self._topics.vectors(model)) not in self.partitions:
            self.partitions |= self._topics.ensure(topic)
