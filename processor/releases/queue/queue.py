"""The release queue, folded from the releases topic."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from confluent_kafka import Message

from f3.artifacts.catalogue.catalogue import Registration
from f3.artifacts.errors import InvalidArtifact
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import Topics
from f3.processor.releases.records import KeyValue, Request, Verdict, parse, records_of
from f3.processor.settings import Settings


@dataclass(eq=False)
class Ticket:
    """A request that has no final verdict yet."""

    submission: str
    name: str
    offset: int
    queued_ms: int
    raw: bytes
    progress: Verdict | None = None

    @cached_property
    def request(self) -> Request:
        """Raises InvalidArtifact. Parsed late, as most requests in the topic are followed by their deletion."""
        request = parse(Request, self.raw)
        if request.artifact.name != self.name:
            raise InvalidArtifact("it was queued under another name; publish it again")
        return request

    @property
    def is_waiting(self) -> bool:
        return self.progress is not None and self.progress.outcome == "waiting"

    def records_of(self, verdict: Verdict) -> list[KeyValue]:
        records = records_of(verdict)
        if self.progress is not None and verdict.outcome not in ("checking", "waiting"):
            records.append((f"progress/{self.submission}/{self.name}", None))
        return records


class QueueState:
    """What the records of the releases topic add up to."""

    def __init__(self) -> None:
        self.tickets: dict[str, Ticket] = {}  # By "submission/name", oldest first.
        self._verdicts: dict[str, bytes] = {}
        self._declarations: dict[str, SourceSpec] = {}

    def declared(self, request: Request) -> tuple[SourceSpec, ...]:
        try:
            return tuple([self._declarations[digest] for digest in request.declarations])
        except KeyError:
            raise InvalidArtifact("its source's declaration cannot be read; publish it again") from None

    def verdict(self, name: str) -> Verdict | None:
        with suppress(KeyError, InvalidArtifact):
            return parse(Verdict, self._verdicts[name])
        return None

    def rejections(self) -> dict[str, Verdict]:
        """By name, those whose last request was rejected."""
        likely = (self.verdict(name) for name, raw in self._verdicts.items() if b'"rejected"' in raw)
        return {verdict.name: verdict for verdict in likely if verdict and verdict.outcome == "rejected"}

    def apply(self, record_key: str, value: bytes | None, offset: int, written_ms: int) -> None:
        kind, _, key = record_key.partition("/")
        if kind == "request":
            self.tickets.pop(key, None)
            submission, slash, name = key.partition("/")
            if value is not None and slash:
                self.tickets[key] = Ticket(submission, name, offset, written_ms, value)
        elif kind == "verdict":
            self._verdicts.pop(key, None)
            if value is not None:
                self._verdicts[key] = value
        elif value is not None:
            with suppress(InvalidArtifact):
                if kind == "declaration":
                    self._declarations.setdefault(key, parse(Registration, value).source)
                elif kind == "progress" and key in self.tickets:
                    self.tickets[key].progress = parse(Verdict, value)


class Queue(QueueState):
    """Follows the releases topic. For one thread. Raises MissingTopic if nothing was ever published."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._follower = Follower(settings, Topics(settings).releases)

    @property
    def offset(self) -> int:
        return self._follower.position

    def poll(self, timeout: float = 0.0) -> bool:
        """Waits for a record and applies all that are at hand. Returns whether there were any."""
        changed = False
        while self._apply_all(self._follower.poll(0 if changed else timeout)):
            changed = True
        return changed

    def catch_up(self) -> bool:
        return self._apply_all(self._follower.catch_up())

    def close(self) -> None:
        self._follower.close()

    def _apply_all(self, records: Iterable[Message]) -> bool:
        changed = False
        for record in records:
            changed = True
            key = (record.key() or b"").decode(errors="replace")
            self.apply(key, record.value(), record.offset() or 0, record.timestamp()[1])
        return changed
