"""The fast path from JSON messages to decoded events, for messages whose values need no conversion.

Other messages are left to parsing.py and rows.py, which would give the same rows for these.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from f3.artifacts.graph.schema import ID, TIME, SourceSpec
from f3.processor.codecs.events.cells import OBJECT, SKIPPED
from f3.processor.codecs.events.columns import TIMESTAMP
from f3.processor.codecs.events.slots import MAX_BATCH_BYTES, PADDING, Scanned, Slots, Times, Unscannable
from f3.processor.codecs.json import message_kernels as kernels

MAX_DEPTH = 64


class Scanner:
    def __init__(self, spec: SourceSpec) -> None:
        """Raises Unscannable."""
        self._spec, self._slots = spec, Slots(spec)
        self._members, self._names = _member_table(self._slots.leaves)
        self._slot_count = int(self._members["slot"].max()) + 1

    def scan(self, payloads: Sequence[bytes | None], now_us: int, times_us: Times | None = None) -> Scanned:
        """`times_us` is for messages that hold no time of their own."""
        raw_bytes, taken = _joined(payloads), np.empty(len(payloads), np.int64)
        if len(raw_bytes) > MAX_BATCH_BYTES:
            return None, taken[:0]
        marks, cells = self._slots.blank(self._slot_count, len(payloads), times_us)
        guesses, holders = np.zeros(kernels.GUESSES, kernels.GUESS), np.empty(MAX_DEPTH, np.int64)
        rows, text_bytes, end = kernels.scan(
            raw_bytes, self._members, self._names, self._slots.limits(now_us), guesses, holders, marks, cells, taken
        )
        if end != len(raw_bytes) - len(PADDING):  # A message has a zero byte of its own, so it was read as two.
            return self.scan([None if b"\0" in (payload or b"") else payload for payload in payloads], now_us, times_us)
        return self._slots.events(raw_bytes, marks, cells, taken[:rows], text_bytes, now_us)

    def columns(self, table: pa.Table) -> dict[str, Any] | None:
        """Scanned events as Parser.parse would give them: values by path, without the paths that have none."""
        spec, columns = self._spec, {}
        for path in self._slots.paths:
            column = table[TIME if path == spec.time else path if path in spec.fields else ID].combine_chunks()
            if column.null_count < len(column):
                columns[path] = column.view(TIMESTAMP) if path == spec.time else column
            elif "." in path:  # Only the parser can tell whether it is null or absent.
                return None
        return columns


def _joined(payloads: Sequence[Any]) -> NDArray[np.uint8]:
    """A copy that the kernel may write in, with a zero byte after each message."""
    with suppress(TypeError):  # A tombstone.
        return np.frombuffer(bytearray(1).join([*payloads, PADDING]), np.uint8)
    return np.frombuffer(bytearray(1).join([*(payload or b"" for payload in payloads), PADDING]), np.uint8)


def _member_table(leaves: dict[str, tuple[int, int]]) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """The kernel's table of member names, from each path's kind and slot.

    As in paths.py, "a.b" is both a member's name and the member b of an object a.
    """
    members = [[SKIPPED, 0, 0, 0, 0, 0], [OBJECT, len(leaves), 0, 0, 0, 0]]
    names, objects = bytearray(), [(kernels.ROOT, leaves)]
    for holder, paths in objects:  # The list grows meanwhile.
        inner: dict[str, dict[str, tuple[int, int]]] = {}
        for path, leaf in paths.items():
            head, dot, rest = path.partition(".")
            if dot:
                inner.setdefault(head, {})[rest] = leaf
        if inner.keys() & paths.keys():
            raise Unscannable
        members[holder][2:4] = len(members), len(members) + len(paths) + len(inner)
        for size, spelt, name in sorted((len(name.encode()), name.encode(), name) for name in [*paths, *inner]):
            kind, slot = paths.get(name, (OBJECT, len(leaves) + len(objects)))
            if name in inner:
                objects.append((len(members), inner[name]))
            members.append([kind, slot, 0, 0, len(names), size])
            names += spelt
    return np.array(list(map(tuple, members)), kernels.MEMBER), np.frombuffer(names, np.uint8)
