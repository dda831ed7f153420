"""A plan's own nodes: what is left of an artifact's operations once they are lowered."""

from collections.abc import Callable, Iterable
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from f3.artifacts.graph.nodes import NO_PARAMS, Params, digest, params_class
from f3.artifacts.graph.schema import TIME, list_of
from f3.planner.opcodes import NULL

# The terms that have parameters, and the names of those.
_PARAMS = {
    "leaf": params_class("kind", "path", "*arguments"),
    "view": params_class("store", "reach"),
    # Of totals: the kind of lane, and 1 for a sum's rounding error. Of a series: the question, and its parameter.
    "answer": params_class("kind", "argument"),
    "const": params_class("bits"),
    "isin": params_class("values"),
    "bucketize": params_class("edges"),
    "bucket": params_class("buckets"),
    "set_bit": params_class("position"),
}


class Term:
    """An operation in a plan. Equal terms are the same object, so make them only with `term`."""

    __slots__ = ("__weakref__", "_id", "inputs", "leaves", "op", "params", "per_item", "reads")

    def __init__(self, op: str, inputs: tuple["Term", ...], params: tuple[Any, ...]) -> None:
        self.op, self.inputs, self._id = op, inputs, ""
        self.params: Params = _PARAMS[op](params) if params else NO_PARAMS
        self.leaves: frozenset[Term]  # The triggering event's columns that it reads.
        self.reads: frozenset[Term]  # The answers from state that it reads.
        self.per_item: bool  # Whether it differs between the items of a list.
        if op == "leaf":
            self.leaves, self.reads = frozenset([self]), _NOTHING
            self.per_item = list_of(self.params.path) is not None and not self.params.kind.startswith("list_")
        elif op == "answer":  # Its other inputs belong to the stored events.
            self.leaves, self.reads, self.per_item = inputs[0].leaves, frozenset([self]), inputs[0].per_item
        else:
            leaves, reads, per_item = _NOTHING, _NOTHING, False
            for source in inputs:
                leaves, reads = _union(leaves, source.leaves), _union(reads, source.reads)
                per_item |= source.per_item
            self.leaves, self.reads, self.per_item = leaves, reads, per_item

    @property
    def view(self) -> "Term":
        """The view that an "answer" term reads."""
        return self.inputs[0]

    @property
    def id(self) -> str:
        """A digest of its content, which is the same in every process."""
        if not self._id:
            params = [[*p[:-1], p.only and p.only.id] if isinstance(p, StoreKey) else p for p in self.params]
            self._id = digest([self.op, [source.id for source in self.inputs], params])
        return self._id


class StoreKey(NamedTuple):
    """Names one log of events by key. Every window with the same StoreKey shares it."""

    topic: str
    keys: tuple[tuple[str, str], ...]  # Paths and types.
    kind: str  # "totals", "series" or "table".
    hop_us: int = 0  # Totals only: old events are folded into buckets this long.
    value_id: str = ""  # Series only: the value that is followed...
    only: Term | None = None  # ...and the condition for an event to be kept.

    @property
    def id(self) -> str:
        return digest([*self[:-1], self.only and self.only.id])


class Reach(NamedTuple):
    """For a trigger at t, the times from t - far_us, rounded down to the hop, to t - near_us."""

    far_us: int
    near_us: int
    hop_us: int


_NOTHING: frozenset[Term] = frozenset()
_interned: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()
_interning = Lock()


def _union(first: frozenset[Term], second: frozenset[Term]) -> frozenset[Term]:
    """The union of two sets. Reuses one that already holds the other, as most do."""
    return second if first <= second else first if second <= first else first | second


def term(op: str, *inputs: Term, params: tuple[Any, ...] = ()) -> Term:
    key = (op, inputs, params)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Term(op, inputs, params)
        return found


def leaf(kind: str, path: str, *params: Any) -> Term:
    """A column that is read straight from the events: a field as "number" or "code", or a test of it."""
    return term("leaf", params=(kind, path, *params))


def bits_of(number: float | None) -> int:
    return NULL if number is None else int(np.float64(number + 0.0).view(np.int64))


def constant(number: float | None) -> Term:
    return term("const", params=(bits_of(number),))


EVENT_TIME = leaf("number", TIME)
TRUE = constant(1)


def key_of(parts: Iterable[Term]) -> Term:
    """One code for a key of any number of fields; null if any of them is."""
    codes = list(parts)
    return codes[0] if len(codes) == 1 else hash_of(codes)


def hash_of(codes: Iterable[Term]) -> Term:
    hashed = constant(0)
    for code in codes:
        hashed = term("mix", hashed, code)
    return hashed


def answers_of(terms: Iterable[Term]) -> set[Term]:
    return set[Term]().union(*[term.reads for term in terms])


def inputs_first(roots: Iterable[Term], is_given: Callable[[Term], bool]) -> list[Term]:
    """Each term once, after its inputs. Does not look inside those that are given."""
    ordered: dict[Term, None] = {}
    for root in roots:
        # Without recursion, since lowering makes a graph several times deeper than its artifact.
        stack = [root]
        while stack:
            top = stack[-1]
            for source in () if top in ordered or is_given(top) else top.inputs:
                if source not in ordered:
                    stack.append(source)
                    break
            else:
                ordered[stack.pop()] = None
    return list(ordered)
