"""Keeps what is served small enough for every worker to hold, and to write to the journal."""

from collections.abc import Collection, Mapping

from f3.artifacts.errors import InvalidArtifact

MAX_UNCOMPRESSED_BYTES = 256 << 20


class PlanSize:
    """The served records of the artifact topic, by key."""

    def __init__(self, records: Mapping[str, bytes]) -> None:
        self._records = dict(records)
        self._uncompressed = _uncompressed_bytes(records)

    def check(self, added: Mapping[str, bytes], dropped: Collection[str] = ()) -> None:
        """Raises InvalidArtifact if a plan with this change would be too large. A plan can always shrink."""
        size = _uncompressed_bytes(added)
        gone = _uncompressed_bytes({key: self._records[key] for key in {*dropped, *added} if key in self._records})
        if self._uncompressed + size - gone > MAX_UNCOMPRESSED_BYTES and size > gone:
            raise _too_large(f"{MAX_UNCOMPRESSED_BYTES >> 20} MiB")

    def add(self, records: Mapping[str, bytes]) -> None:
        size = _uncompressed_bytes({key: raw for key, raw in records.items() if self._records.get(key) != raw})
        self._uncompressed += size
        self._records |= records


def _too_large(limit: str) -> InvalidArtifact:
    return InvalidArtifact(
        f"the served features and models would be over {limit}, which is more than workers can hold; "
        "retire features, or put long lists of values in a Table"
    )


def _uncompressed_bytes(records: Mapping[str, bytes]) -> int:
    return 2 * sum(map(len, records)) + sum(map(len, records.values()))
