"""A thread for each kind of check, so that a slow kind never holds up a quick one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from heapq import nsmallest
from typing import Generic, TypeVar

from f3.processor.releases.queue.queue import Ticket

Job = TypeVar("Job")
Result = TypeVar("Result")


class CheckExecutor(Generic[Job, Result]):
    """Runs one batch at a time, of the most urgent jobs. Only `check` runs on the other thread."""

    def __init__(self, name: str, check: Callable[[list[Job]], list[Result]], batch_size: int) -> None:
        self._check, self._batch_size = check, batch_size
        self._thread = ThreadPoolExecutor(1, f"f3-{name}")
        self._waiting: dict[Ticket, tuple[float, Job]] = {}
        self._running: dict[Ticket, Job] = {}
        self._future: Future[list[Result]] | None = None

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._waiting or ticket in self._running

    def __bool__(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, ticket: Ticket, rank: float, job: Job) -> None:
        self._waiting[ticket] = (rank, job)

    def keep_only(self, tickets: set[Ticket]) -> None:
        self._waiting = {ticket: entry for ticket, entry in self._waiting.items() if ticket in tickets}

    def start(self) -> None:
        """Starts the next batch, unless one is running."""
        if self._waiting and self._future is None:
            batch = nsmallest(self._batch_size, self._waiting, key=lambda ticket: self._waiting[ticket][0])
            self._running = {ticket: self._waiting.pop(ticket)[1] for ticket in batch}
            self._future = self._thread.submit(self._check, list(self._running.values()))

    def finished(self) -> list[tuple[Ticket, Job, Result]]:
        """The results of a batch that has ended. If it raised, so does this, and the executor forgets its jobs."""
        if self._future is None or not self._future.done():
            return []
        future, running, self._future, self._running = self._future, self._running, None, {}
        return [(ticket, job, result) for (ticket, job), result in zip(running.items(), future.result(), strict=True)]

    def close(self) -> None:
        self._thread.shutdown(wait=False)
