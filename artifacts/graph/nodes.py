"""The one small type that every computation is made of."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from hashlib import blake2b
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from f3.artifacts.graph.schema import Type

NodeType = Type | Literal["null", "window", "row"]


class Params(tuple[Any, ...]):
    """An operation's parameters, read by name, as in `window.params.hop`. Ids and JSON hold only their values."""

    __slots__ = ()
    names: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_params, (self.names, tuple(self))


NO_PARAMS = Params()


@cache
def params_class(*names: str) -> type[Params]:
    """The Params that have these names. A last name with a star, as in "*rest", takes all remaining values."""
    getters = {
        name.lstrip("*"): property(itemgetter(slice(index, None) if name.startswith("*") else index))
        for index, name in enumerate(names)
    }
    return type("Params", (Params,), {"__slots__": (), "names": names, **getters})


def _unpickle_params(names: tuple[str, ...], values: tuple[Any, ...]) -> Params:
    return params_class(*names)(values)


class Read(NamedTuple):
    """A field of the triggering event. With no topic, it is found by name in whichever source triggers."""

    topic: str | None
    path: str
    type: Type


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """An operation on other nodes. Nodes that do equal work have equal ids, in any process."""

    op: str
    inputs: tuple["Node", ...]
    params: Params
    type: NodeType
    id: str
    depth: int = 0
    reads: frozenset[Read] = field(default=frozenset())
    stateful: bool = False  # Whether it depends on any event but the triggering one.

    def __hash__(self) -> int:
        return hash(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.id == other.id

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.id})"


def digest(content: object) -> str:
    """96 bits of BLAKE2b over compact JSON. Stored ids depend on every detail of this."""
    return blake2b(_to_json(content).encode(), digest_size=12).hexdigest()


_to_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def node_id(op: str, inputs: Iterable[Node], params: Params) -> str:
    return digest([op, [node.id for node in inputs], params])


def inputs_first(roots: Iterable[Node]) -> list[Node]:
    """Every node under the roots once, each after its inputs and as close to them as possible."""
    ordered: dict[str, Node] = {}

    def visit(node: Node) -> None:
        for source in node.inputs:
            if source.id not in ordered:
                visit(source)
        ordered[node.id] = node

    for root in roots:
        if root.id not in ordered:
            visit(root)
    return list(ordered.values())
