"""What the releases topic holds: requests that wait, and verdicts on them.

declaration/<digest>           a source with all its fields, shared by the requests that name it
request/<submission>/<name>    one feature or model of one publish; deleted when it is finished
progress/<submission>/<name>   why that request is taking time; deleted with it
verdict/<name>                 how the name's last request ended
"""

import getpass
import socket
from typing import Annotated, Literal, TypeVar

import orjson
from pydantic import Field

from f3.artifacts.catalogue.artifact import Artifact, Name, Note, parse_versioned
from f3.artifacts.errors import InvalidArtifact
from f3.artifacts.graph.schema import FieldPath, Record, checked
from f3.processor.clock import now_ms

R = TypeVar("R", bound=Record)
KeyValue = tuple[str, bytes | None]
Outcome = Literal["checking", "waiting", "released", "unchanged", "rejected"]

# Thousands of artifacts are mostly alike, and someone is waiting for each write.
PRODUCER_DEFAULTS = {"compression.type": "zstd", "linger.ms": 2, "retry.backoff.ms": 5}
MAX_REASON_LENGTH = 2_000


class Request(Record):
    format_version: Literal[1] = 1
    artifact: Annotated[Artifact, Field(discriminator="kind")]
    declarations: tuple[str, ...] = Field(max_length=64)  # Their digests.
    by: Note = ""
    upgrade: tuple[Name, ...] = ()  # A model's pins that move to the live version.
    revert: bool = False  # It may repeat an older version.
    accept: Note | None = None  # Why its values may shift.
    # A model accepts the shifts of only these features, if it names any.
    shift_of: tuple[Name, ...] = Field(default=(), exclude_if=lambda names: not names)
    # Fields that it may read although no recent message has them.
    accept_absent: tuple[FieldPath, ...] = Field(default=(), exclude_if=lambda paths: not paths)
    # Those of its features (for a feature, itself) that may be null for want of history.
    accept_cold: tuple[Name, ...] = Field(default=(), exclude_if=lambda names: not names)

    def accepts_shift_of(self, feature: str) -> bool:
        return bool(self.accept) and (not self.shift_of or feature in self.shift_of)


class Figures(Record):
    """Two versions of a feature on the same events. Pairs are (before, after)."""

    feature: str
    model: str
    rows: int = 0
    null_rate: tuple[float, float] | None = None
    mean: tuple[float | None, float | None] | None = None
    movement: float | None = None  # The mean change of a value, over the spread of the old values.
    distance: float | None = None  # Kolmogorov-Smirnov.
    cpu_us: tuple[float, float] | None = None  # Estimated, for one event.
    complaints: tuple[str, ...] = ()


class Verdict(Record):
    format_version: Literal[1] = 1
    name: str
    outcome: Outcome
    submission: str = ""
    at_ms: int = Field(default_factory=now_ms)
    version: int | None = None  # The one that is live afterwards.
    reason: str = ""  # Why it was rejected, or what it waits for.
    notes: tuple[str, ...] = ()
    figures: tuple[Figures, ...] = ()

    @property
    def ok(self) -> bool:
        return self.outcome in ("released", "unchanged")


def request_key(submission: str, name: str) -> str:
    return f"request/{submission}/{name}"


def records_of(verdict: Verdict) -> list[KeyValue]:
    """What announces the verdict and, if it is final, takes its request off the queue."""
    value = verdict.model_dump_json().encode()
    progress = f"progress/{verdict.submission}/{verdict.name}"
    if verdict.outcome in ("checking", "waiting"):
        return [(progress, value)]
    return [(f"verdict/{verdict.name}", value), (request_key(verdict.submission, verdict.name), None)]


def parse(kind: type[R], raw: bytes) -> R:
    """Raises InvalidArtifact, and nothing else, for any bytes that are not such a record."""
    try:
        return checked(kind, parse_versioned(raw))
    except (RecursionError, orjson.JSONEncodeError):
        raise InvalidArtifact("it is corrupt: nested too deeply") from None


def author() -> str:
    """Who is running this, as `f3 history` will show it."""
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # A container's user may have no name.
        return socket.gethostname()


def some_of(names: list[str], shown: int = 5) -> str:
    """A list for a message, which stays one line however long the list is."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
