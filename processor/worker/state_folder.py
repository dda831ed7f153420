"""A worker's folder on local disk, which holds its snapshots and the ids that it keeps across restarts."""

import fcntl
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Literal
from uuid import uuid4

from pydantic import Field, ValidationError

from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import Record


def new_id() -> str:
    return uuid4().hex[:12]


Id = Annotated[str, Field(pattern="^[0-9a-f]{12}$", default_factory=new_id)]


class AbortedTransaction(Record):
    """Where and when one transaction wrote. A record does not show its producer, so its timestamp has to do."""

    topics: frozenset[str]
    began_ms: int
    ended_ms: int


class WorkerIdentity(Record):
    format_version: Literal[1] = 1
    worker_id: Id
    producer_id: Id  # A restart ends its predecessor's open transaction at once, by starting a producer with this.
    is_in_doubt: bool = False  # That producer may have had a transaction whose outcome nobody heard.
    aborted: AbortedTransaction | None = (
        None  # That producer's last transaction, until nothing of it is open for certain.
    )
    # Aborts that wait for a partition to take their marker, by the producer id that was given up for them.
    unfinished: dict[str, AbortedTransaction] = Field(default={}, exclude_if=lambda unfinished: not unfinished)


class StateFolder:
    """One process's own numbered folder, so that any number of workers can be given the same --state-dir."""

    def __init__(self, root: Path, namespace: str) -> None:
        try:
            for self.slot in count():
                self.path = root / namespace / str(self.slot)
                self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._lock = (self.path / "worker.json").open("a+b", buffering=0)
                try:
                    fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    self._lock.close()
        except OSError as error:
            raise F3Error(f"cannot keep state in {root}: {error.strerror}; choose another --state-dir") from None
        self._lock.seek(0)
        try:
            self.identity = WorkerIdentity.model_validate_json(self._lock.read(1 << 20))
        except ValidationError:
            self.identity = WorkerIdentity.model_validate({})
        for unfinished in self.path.glob("*.partial"):
            unfinished.unlink()

    def note(self, **changes: object) -> None:
        """Changes these fields of the identity. If that is not stored whole, the next worker here is a new one."""
        self.identity = self.identity.model_copy(update=changes)
        with suppress(OSError):  # A full disk stops no vectors, and snapshots report it.
            self._lock.truncate(0)
            self._lock.write(self.identity.model_dump_json().encode())

    def close(self) -> None:
        self._lock.close()
