"""What a topic's messages hold, as registered once for a deployment."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, WrapValidator, model_validator

from f3.artifacts.durations import HOUR_US, MAX_DURATION_US, spell_duration
from f3.artifacts.errors import InvalidArtifact, first_complaint

MAX_FIELDS = 2_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
EARLIEST_US = (datetime.min.replace(tzinfo=UTC) - EPOCH) // MICROSECOND
LATEST_US = (datetime.max.replace(tzinfo=UTC) - EPOCH) // MICROSECOND

Type = Literal["str", "int", "float", "bool", "time"]
KEY_TYPES: tuple[Type, ...] = ("str", "int", "bool")
Topic = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._-]{1,249}$")]
# "price", "user.id", "tags[]" for a list of values, "candidates[].ad_id" for a list of objects.
FieldPath = Annotated[str, StringConstraints(pattern=r"^[^$\[\]][^\[\]]*(\[\](\.[^\[\]]+)?)?$", max_length=256)]
Microseconds = Annotated[int, Field(ge=0, le=MAX_DURATION_US)]
Instant = Annotated[int, Field(ge=EARLIEST_US, le=LATEST_US)]  # Microseconds since 1970.

# Decoded events are an Arrow table with a column for each field path, and these.
TIME = "$time"  # int64 microseconds, never null
ID = "$id"  # text; only if the source has an id
DELETED = "$deleted"  # bool; only for a table, true for a tombstone
# The time of a table that declares none: the Kafka record's timestamp, unless the row has a member of this name.
RECORD_TIME = "$timestamp"


class Record(BaseModel):
    """A value that crosses Kafka or the disk: immutable, with nothing unknown in it.

    A field with an alias is stored under that.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)


R = TypeVar("R", bound=Record)


def _path_or_record_time(time: object, as_path: Callable[[object], str]) -> str:
    return RECORD_TIME if time == RECORD_TIME else as_path(time)


class SourceSpec(Record):
    """A stream of events or, with `key`, a table of rows that replace each other."""

    topic: Topic
    time: Annotated[FieldPath, WrapValidator(_path_or_record_time)]
    time_unit: Literal["s", "ms", "us", "ns"] = "ms"
    id: FieldPath | None = None
    key: FieldPath | None = None
    encoding: Literal["json", "registry"] = "json"
    envelope: Literal["debezium"] | None = Field(default=None, exclude_if=lambda envelope: envelope is None)
    grace_us: Microseconds = HOUR_US
    wait_us: Microseconds = 0
    since_us: Instant | None = Field(default=None, exclude_if=lambda since_us: since_us is None)
    # Its "topic" is only a name: its events are requests, which no worker reads and nothing stores.
    is_request: bool = Field(default=False, exclude_if=lambda is_request: not is_request)
    fields: dict[FieldPath, Type] = Field(max_length=MAX_FIELDS)

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if any(list_of(path) for path in (self.time, self.id or "", self.key or "")):
            raise ValueError("the time, id and key cannot lie in a list")
        if self.key is not None and self.fields.get(self.key) not in KEY_TYPES:
            raise ValueError(f"declare the key {self.key!r} in fields, as str or int")
        if self.time == RECORD_TIME and self.key is None:
            raise ValueError("only a Table can use the record's timestamp; name the field with the event's time")
        if self.is_request and self.key is not None:
            raise ValueError("a request cannot be a table")
        if self.wait_us > self.grace_us:
            raise ValueError("wait is longer than grace; events that are worth waiting for are not late")
        if self.time in self.fields:
            raise ValueError(f"{self.time!r} is the event time; leave it out of fields")
        for path in self.fields:
            for end, mark in enumerate(path):
                if mark in ".[" and path[:end] in self.fields:
                    raise ValueError(f"{path[:end]!r} is declared both as a value and as holding {path!r}")
        return self

    def __hash__(self) -> int:
        return hash((self.topic, len(self.fields)))

    def merged_with(self, other: "SourceSpec") -> "SourceSpec":
        """This declaration with the other's new fields and `since`. Raises InvalidArtifact where the two disagree."""
        if other is self:
            return self
        if self.is_request != other.is_request:
            raise InvalidArtifact(f"{self.topic!r} names both a Request and a topic; give the Request another name")
        for setting in ("time", "time_unit", "id", "key", "encoding", "envelope", "grace_us", "wait_us"):
            ours, theirs = getattr(self, setting), getattr(other, setting)
            if ours != theirs:
                if setting.endswith("_us"):
                    ours, theirs = spell_duration(ours), spell_duration(theirs)
                raise InvalidArtifact(
                    f"topic {self.topic!r} is registered with {setting.removesuffix('_us')}={ours!r}, "
                    f"not {theirs!r}; declare it the same way"
                )
        since_us = self._agreed_since_us(other)
        if since_us == self.since_us and other.fields.items() <= self.fields.items():
            return self
        for path, declared in other.fields.items():
            if self.fields.get(path, declared) != declared:
                raise InvalidArtifact(
                    f"field {path!r} of topic {self.topic!r} is registered as {self.fields[path]}, "
                    f"not {declared}; declare it the same way"
                )
        fields = dict(sorted((self.fields | other.fields).items()))
        return checked(SourceSpec, dict(self) | {"fields": fields, "since_us": since_us})

    def _agreed_since_us(self, other: "SourceSpec") -> int | None:
        if self.since_us is None:
            return other.since_us
        if other.since_us is not None and other.since_us != self.since_us:
            ours, theirs = ((EPOCH + time_us * MICROSECOND).isoformat() for time_us in (self.since_us, other.since_us))
            raise InvalidArtifact(
                f"topic {self.topic!r} is registered with since={ours!r}, not {theirs!r}; "
                "declare it the same way, or leave it out"
            )
        return self.since_us


def no_window_over(request: SourceSpec) -> str:
    return f"{request.topic!r} is a Request, which is not stored; take the window over a Source, by the same key"


def list_of(path: str) -> str | None:
    """The list that a field lies in, if any: "candidates" for "candidates[].ad_id"."""
    name, mark, _ = path.partition("[]")
    return name if mark else None


def checked(kind: type[R], content: object) -> R:
    """Builds a record, or raises InvalidArtifact with one line on what is wrong."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise InvalidArtifact(first_complaint(error)) from None
