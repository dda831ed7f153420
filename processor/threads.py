"""The worker's background threads."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

SWITCH_SECONDS, QUICK_SWITCH_SECONDS = 0.0005, 0.00005


@contextmanager
def giving_way() -> Iterator[None]:
    """For long work in Python. One step of events lets go of the GIL dozens of times, and waits each time for it."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(QUICK_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(max(usual, SWITCH_SECONDS))  # Another thread may have been giving way already.


class Background:
    """Runs `_run` on a thread. What that raises is raised again by `check`, on the thread that owns this."""

    def __init__(self) -> None:
        self._stopping = Event()
        self._error: BaseException | None = None
        self._thread = Thread(target=self._guarded, name=type(self).__name__.lower(), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, patience: float = 0.0) -> None:
        self._stopping.set()
        if patience and self._thread.is_alive():
            self._thread.join(patience)

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        raise NotImplementedError

    def _guarded(self) -> None:
        try:
            self._run()
        except BaseException as error:
            self._error = error
