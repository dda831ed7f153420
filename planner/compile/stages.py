"""How a pass gets from its triggers to their values: keys, then answers from state, then steps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat

from f3.planner.compile.frames import Frame, is_leaf
from f3.planner.compile.program import Program, compile_program
from f3.planner.compile.store_plans import StorePlan, by_view, in_order
from f3.planner.compile.terms import Reach, StoreKey, Term, answers_of, inputs_first, key_of
from f3.planner.compile.tiles import lane_of
from f3.planner.opcodes import SERIES_BY_CODE, TILE_LANES, TILE_SIZE, Op


@dataclass(frozen=True, slots=True)
class Question:
    """One aggregate of a series. `argument` is how many ranks are wanted, or else the bits of its parameter."""

    kind: int  # A SeriesOp.
    value: Term
    argument: int

    @property
    def width(self) -> int:
        return self.argument if SERIES_BY_CODE[self.kind].ranked else 1


@dataclass(frozen=True, slots=True)
class View:
    reach: Reach
    offset: int  # Where its answers start among a trigger's.
    tiles: list[int]
    questions: list[Question]

    @property
    def width(self) -> int:
        return len(self.tiles) * TILE_SIZE + sum(question.width for question in self.questions)


@dataclass(frozen=True, slots=True)
class Lookup:
    """The views of one store that are looked up by one key."""

    store: StoreKey
    key: Term
    views: list[View]


@dataclass(frozen=True, slots=True)
class Stage:
    frame: Frame  # Its program computes the keys.
    lookups: list[Lookup]
    answers_width: int
    program: Program


def plan_stages(
    columns: Mapping[int, Term], answers: set[Term], per_item: bool, stores: Mapping[StoreKey, StorePlan]
) -> list[Stage]:
    """Plans a stage for the events. Over a list, it computes what all items share, and a second stage the rest."""
    if not per_item:
        return [_plan_stage(columns, [], _leaves_of(columns.values()), answers, is_leaf, stores)]

    def is_given(term: Term) -> bool:
        return is_leaf(term) or not term.per_item

    needed = inputs_first(columns.values(), lambda term: is_given(term) or term.op == "answer")
    given = set(filter(is_given, needed))
    items = _plan_stage(columns, [], given, {term for term in needed if term.op == "answer"} - given, is_given, stores)
    shared = [term for term in items.frame.given if not term.per_item]
    return [_plan_stage({}, shared, _leaves_of(shared), answers_of(shared), is_leaf, stores), items]


def _leaves_of(terms: Iterable[Term]) -> set[Term]:
    return set[Term]().union(*{term.leaves for term in terms})


def _plan_stage(
    columns: Mapping[int, Term],
    handed_down: list[Term],
    given: set[Term],
    answers: set[Term],
    is_given: Callable[[Term], bool],
    stores: Mapping[StoreKey, StorePlan],
) -> Stage:
    lookups, offset_of, width = _plan_lookups(answers, stores)
    before = [*(lookup.key for lookup in lookups), *(term for term in handed_down if not term.reads)]
    after = [term for term in handed_down if term.reads]
    frame = Frame(before, is_given, in_order(given), after)
    loads = frame.loads() | dict(zip(offset_of, zip(repeat(Op.load_cell), offset_of.values()), strict=True))
    emitted = zip(columns.values(), zip(repeat(Op.emit), columns), strict=True)
    program = compile_program(loads, chain(emitted, [(term, (Op.store_column, frame.row_of[term])) for term in after]))
    return Stage(frame, lookups, width, program)


def _plan_lookups(
    answers: set[Term], stores: Mapping[StoreKey, StorePlan]
) -> tuple[list[Lookup], dict[Term, int], int]:
    grouped = by_view(answers)
    lookups: dict[tuple[StoreKey, Term], Lookup] = {}
    offset_of: dict[Term, int] = {}
    width = 0
    for view in sorted(grouped, key=_place_of):
        store, reach = view.params
        if store.kind == "totals":
            positions = stores[store].positions
            places = {a: positions[lane_of(a)] + a.params.argument * TILE_LANES for a in grouped[view]}
            planned, offsets = _view_of_totals(reach, width, places)
        else:
            planned, offsets = _view_of_series(reach, width, in_order(grouped[view]))
        offset_of |= offsets
        width += planned.width
        key = key_of(view.inputs)
        lookups.setdefault((store, key), Lookup(store, key, [])).views.append(planned)
    # An odd number of cache lines, so that the rows of a block do not compete for the same few cache sets.
    lines = -(-width // TILE_LANES) | 1
    return list(lookups.values()), offset_of, lines * TILE_LANES


def _place_of(view: Term) -> tuple[object, ...]:
    """Sorts views: totals first, so each tile starts on a cache line, then series in their stores' order."""
    store, reach = view.params
    return "" if store.kind == "totals" else store.id, reach.near_us, reach, view.id


def _view_of_totals(reach: Reach, offset: int, places: Mapping[Term, int]) -> tuple[View, dict[Term, int]]:
    tiles = sorted({place // TILE_SIZE for place in places.values()})
    start_of = {tile: offset + index * TILE_SIZE for index, tile in enumerate(tiles)}
    offsets = {answer: start_of[place // TILE_SIZE] + place % TILE_SIZE for answer, place in places.items()}
    return View(reach, offset, tiles, []), offsets


def _view_of_series(reach: Reach, offset: int, answers: Sequence[Term]) -> tuple[View, dict[Term, int]]:
    """Plans a view's questions and each answer's offset. All ranks of one value make one question."""
    grouped: dict[tuple[int, Term, int], list[Term]] = {}
    for answer in answers:
        kind, argument = answer.params
        grouped.setdefault((kind, answer.inputs[1], 0 if SERIES_BY_CODE[kind].ranked else argument), []).append(answer)
    offsets: dict[Term, int] = {}
    questions, position = [], offset
    for (kind, value, argument), group in grouped.items():
        ranked = SERIES_BY_CODE[kind].ranked
        ranks = [answer.params.argument if ranked else 0 for answer in group]
        questions.append(Question(kind, value, max(ranks) + 1 if ranked else argument))
        offsets |= {answer: position + rank for answer, rank in zip(group, ranks, strict=True)}
        position += questions[-1].width
    return View(reach, offset, [], questions), offsets
