"""A frame is a matrix with a row for each term and a column for each event."""

from collections.abc import Callable, Iterable, Sequence

from f3.planner.compile.program import Move, compile_program
from f3.planner.compile.terms import Term, inputs_first
from f3.planner.opcodes import Op


def is_leaf(term: Term) -> bool:
    return term.op == "leaf"


class Frame:
    """The caller fills the rows of the `given` terms, which come first; the program then fills the `wanted`."""

    def __init__(
        self,
        wanted: Sequence[Term],
        is_given: Callable[[Term], bool] = is_leaf,
        also_given: Iterable[Term] = (),
        filled_later: Iterable[Term] = (),
    ) -> None:
        self.given = list(dict.fromkeys([*filter(is_given, inputs_first(wanted, is_given)), *also_given]))
        self.row_of = {term: row for row, term in enumerate(dict.fromkeys([*self.given, *wanted, *filled_later]))}
        loads = self.loads()
        stores = [(term, (Op.store_column, self.row_of[term])) for term in dict.fromkeys(wanted) if term not in loads]
        self.program = compile_program(loads, stores)

    def loads(self) -> dict[Term, Move]:
        return {term: (Op.load_column, row) for row, term in enumerate(self.given)}
