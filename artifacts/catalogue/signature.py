"""What is asked of every feature whenever any one is released, kept where it is quick to reach.

Artifacts lie far apart in memory, and each question about one follows several pointers. With 20,000 features,
waiting for those would take most of a release.
"""

from dataclasses import dataclass
from weakref import WeakValueDictionary

from f3.artifacts.graph.nodes import Node, Read
from f3.artifacts.graph.schema import SourceSpec


@dataclass(frozen=True, eq=False)
class Requirements:
    """What a feature asks of a deployment. Thousands ask alike and share one of these, which is checked once."""

    sources: tuple[SourceSpec, ...]
    reads: tuple[frozenset[Read], ...]  # Of each column.


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    name: str
    version: int
    label: str
    columns: tuple[str, ...]
    graph: tuple[Node, ...]
    requirements: Requirements


_shared: WeakValueDictionary[tuple[object, ...], Requirements] = WeakValueDictionary()


def requirements_of(sources: tuple[SourceSpec, ...], graph: tuple[Node, ...]) -> Requirements:
    reads = tuple([output.reads for output in graph])
    # Artifacts share their declarations, and comparing two is slow. A Demands holds its own, so their ids stay theirs.
    key = (*map(id, sources), reads)
    return _shared.get(key) or _shared.setdefault(key, Requirements(sources, reads))
