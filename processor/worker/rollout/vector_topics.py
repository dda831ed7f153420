"""Makes what must exist in Kafka before a model's first vector: its topic and its layout."""

import logging
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future

from f3.artifacts.errors import F3Error
from f3.planner.compile.plan import Plan
from f3.processor.catalogue.layouts import write_layouts
from f3.processor.journal.reading import WRITING
from f3.processor.kafka import clients
from f3.processor.kafka.topics import Topics
from f3.processor.settings import Settings
from f3.processor.threads import SerialExecutor

log = logging.getLogger("f3.worker")


class VectorTopics:
    """Has a thread of its own, the only one that writes layouts or replaces `partitions`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._topics = settings, Topics(settings)
        self._producer = clients.producer(settings, defaults=WRITING | {"delivery.report.only.error": False})
        self._executor = SerialExecutor("vector-topics")
        self._layouts_written: set[int] = set()
        self.partitions: Mapping[str, int] = {}  # By topic. Never changed in place, so any thread may read it.

    def prepare(self, plan: Plan) -> Future[dict[str, str]]:
        """Starts to create the plan's topics and to write its layouts.

        The future says why, by model, for topics that cannot be used. It may raise F3Error.
        """
        return self._executor.submit(lambda: self._prepare(plan))

    def has_written(self, layout_id: int) -> bool:
        """Whether a vector may name this layout. For any thread."""
        return layout_id in self._layouts_written

    def note_partitions(self, counts: Mapping[str, int]) -> None:
        """Takes partition counts that another thread has looked up. Does not wait."""
        self._executor.submit(lambda: self._note_partitions(counts))

    def refused_among(self, models: Iterable[str], reported: Collection[str]) -> dict[str, str]:
        """Creates the models' topics on the caller's thread, and says why, by model, for those that cannot be used.

        Logs those that are not among `reported`. Raises Unreachable.
        """
        refused = {}
        for model in models:
            try:
                if counts := self._create_if_unknown(model):
                    self.note_partitions(counts)
            except clients.Unreachable:
                raise
            except F3Error as error:
                refused[model] = str(error)
                if model not in reported:
                    log.error("cannot serve model %r yet: %s", model, error)
        return refused

    def close(self) -> None:
        self._executor.close()

    def _prepare(self, plan: Plan) -> dict[str, str]:
        refused = {}
        for layout in plan.layouts:
            try:
                self._note_partitions(self._create_if_unknown(layout.model))
                if layout.id not in self._layouts_written:  # One at a time, since one can be too large for the topic.
                    write_layouts(self._producer, self._settings, [layout])
                    self._layouts_written.add(layout.id)
            except clients.Unreachable:
                raise
            except F3Error as error:
                refused[layout.model] = str(error)
        return refused

    def _note_partitions(self, counts: Mapping[str, int]) -> None:
        self.partitions = {**self.partitions, **counts}

    def _create_if_unknown(self, model: str) -> dict[str, int]:
        topic = self._topics.vectors(model)
        return {} if topic in self.partitions else self._topics.ensure(topic)
