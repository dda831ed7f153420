"""Finishes aborts that wait for one partition, so that the worker need not wait with them."""

from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaException, Producer

from f3.artifacts.errors import F3Error
from f3.processor.settings import Settings
from f3.processor.threads import Background
from f3.processor.worker.commit.hanging_transactions import make_sure_of_abort
from f3.processor.worker.commit.refusals import unavailable
from f3.processor.worker.state_folder import AbortedTransaction


class AbortFinisher(Background):
    """Takes a transactional id that the worker has given up, so that nothing is ever committed under it."""

    def __init__(self, settings: Settings, aborted: AbortedTransaction, start_producer: Callable[[], Producer]) -> None:
        super().__init__()
        self._settings, self._aborted, self._start_producer = settings, aborted, start_producer
        self.is_done = False
        self.start()

    def _run(self) -> None:
        while not self.is_done and not self._stopping.wait(1):
            with suppress(F3Error, KafkaException):
                if not any("no leader" in why for why in unavailable(self._settings, self._aborted.topics).values()):
                    make_sure_of_abort(self._start_producer(), self._settings, self._aborted)
                    self.is_done = True
