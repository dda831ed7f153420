"""Keeps what is served small enough for one record of the journal, which a first worker has to write to start."""

from collections.abc import Collection, Mapping

from f3.artifacts.errors import InvalidArtifact

MAX_COMPRESSED_BYTES = 12 << 20  # A record has 16 MiB, and each worker may compress its artifacts in another order.
MAX_UNCOMPRESSED_BYTES = 256 << 20  # Every worker holds them, and they compress a thousandfold at best.


class PlanSize:
    """The served records of the artifact topic, by key."""

    def __init__(self, records: Mapping[str, bytes]) -> None:
        self._records = dict(records)
        self._uncompressed = self._at_most = _uncompressed_bytes(records)

    def check(self, added: Mapping[str, bytes], dropped: Collection[str] = ()) -> None:
        """Raises InvalidArtifact if a plan with this change would be too large. A plan can always shrink."""
        size = _uncompressed_bytes(added)
        gone = _uncompressed_bytes({key: self._records[key] for key in {*dropped, *added} if key in self._records})
        if self._uncompressed + size - gone > MAX_UNCOMPRESSED_BYTES and size > gone:
            raise _too_large(f"{MAX_UNCOMPRESSED_BYTES >> 20} MiB")
        if self._at_most + size <= MAX_COMPRESSED_BYTES:
            return
        self._at_most = _compressed_bytes(self._records)
        if self._at_most + size > MAX_COMPRESSED_BYTES:
            kept = {key: raw for key, raw in self._records.items() if key not in dropped}
            if _compressed_bytes({**kept, **added}) > max(MAX_COMPRESSED_BYTES, self._at_most):
                raise _too_large(f"{MAX_COMPRESSED_BYTES >> 20} MiB when compressed")

    def add(self, records: Mapping[str, bytes]) -> None:
        size = _uncompressed_bytes({key: raw for key, raw in records.items() if self._records.get(key) != raw})
        self._uncompressed += size
        self._at_most += size
        self._records |= records


def _too_large(limit: str) -> InvalidArtifact:
    return InvalidArtifact(
        f"the served features and models would be over {limit}, which workers cannot start with; "
        "retire features, or put long lists of values in a Table"
    )


def _uncompressed_bytes(records: Mapping[str, bytes]) -> int:
    return 2 * sum(map(len, records)) + sum(map(len, records.values()))


def _compressed_bytes(records: Mapping[str, bytes]) -> int:
    """As an activation holds them. Its header is not compressed, and has the sources and up to every key."""
    from f3.processor.journal.served import pack_artifacts  # Brings in Arrow, which most publishes do without.

    header = sum(len(raw) if key.startswith("source/") else len(key) for key, raw in records.items())
    return header + len(pack_artifacts(records))
