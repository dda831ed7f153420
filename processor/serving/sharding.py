"""Which shard a request belongs to. Clients and servers both ask here, and need no kernels for it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from xxhash import xxh64_intdigest

from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import Type
from f3.planner.compile.texts import text_code
from f3.processor.codecs.events.paths import objects_in
from f3.processor.codecs.events.values import rule_for


def shard_of_request(request: Mapping[str, Any], path: str, kind: Type, shards: int) -> int | None:
    """The shard whose stores hold the request's key. None if it has no key, so that any server can answer it."""
    [raw] = objects_in([request]).find(path) or [None] if "." in path else [request.get(path)]
    key: Any = None
    with suppress(ValueError):
        key = rule_for(kind, "ms")(raw)
    if key is None:
        return None
    code = text_code(key) if isinstance(key, str) else int(key)
    mixed = xxh64_intdigest(code.to_bytes(8, "little", signed=True))
    return (mixed - (mixed >> 63 << 64)) % shards


def parse_shards(text: str) -> list[int]:
    """Reads a list like "0-3,8"."""
    shards: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise F3Error(f"{text!r:.60} is not a list of shards; write it like 0-3,8")
        shards += span
    return shards
