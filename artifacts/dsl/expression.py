"""Values that people combine with operators. A mistake is not raised, but reported by the feature that uses it."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial, wraps
from itertools import islice
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar, cast

from f3.artifacts.dsl.mistakes import PYTHON_LOGIC, Mistake, blame_misuse, note_misuse, user_place
from f3.artifacts.errors import InvalidArtifact, choose_from
from f3.artifacts.graph.checking import make_node
from f3.artifacts.graph.datatypes import MAX_CHOICES, MAX_TEXT
from f3.artifacts.graph.nodes import Node
from f3.artifacts.graph.operations import OPERATIONS, type_of_scalar
from f3.artifacts.graph.schema import SourceSpec

P = ParamSpec("P")
T = TypeVar("T")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
TRUE = make_node("const", (), ("bool", True))
NOT_A_NUMBER_YET = (
    "an expression has no value until an event comes, so float(), int(), round() and math's functions do not work "
    "on it; use its methods, such as x.log1p(), x.sqrt() and x.floor()"
)
# NumPy's names, for a NumPy number on the left of an operator, and for np.log1p(x) and its like.
_NUMPY_OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"}
_NUMPY_OPERATORS |= {"remainder": "mod", "floor_divide": "floordiv", "bitwise_and": "and_", "bitwise_or": "or_"}
_NUMPY_OPERATORS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq"}
_NUMPY_OPERATORS |= {"not_equal": "ne", "negative": "neg", "absolute": "abs"}
_NUMPY_METHODS = {"maximum": "at_least", "minimum": "at_most"}

# Names from SQL, pandas and Polars. The nearest spelling would mislead: for median, it is mean.
CALLED_HERE = {
    "avg": "mean(x)",
    "median": "quantile(x, 0.5)",
    "percentile": "quantile(x, q), with q from 0 to 1",
    **dict.fromkeys(("nunique", "n_unique", "count_distinct"), "distinct(x)"),
    **dict.fromkeys(("fillna", "coalesce"), "fill_null(y)"),
    **dict.fromkeys(("notnull", "notna", "is_not_null"), "is_null(), with ~ before it"),
}


class Invalid(Exception):
    """Raised on using a broken expression, so that what is built from it reports the same mistake."""

    def __init__(self, mistake: Mistake) -> None:
        self.mistake = mistake


def attempt(build: Callable[[], T]) -> T | Mistake:
    """Calls `build`, and returns its result or the user's mistake."""
    if mistake := blame_misuse():
        return mistake
    try:
        return build()
    except Invalid as invalid:
        return invalid.mistake
    except (InvalidArtifact, TypeError, ValueError, OverflowError) as error:
        return Mistake(user_place(), str(error))


def forgiving(build: Callable[P, T]) -> Callable[P, T]:
    @wraps(build)
    def forgive(*args: P.args, **kwargs: P.kwargs) -> T:
        built = attempt(lambda: build(*args, **kwargs))
        return cast(T, Broken(built)) if isinstance(built, Mistake) else built

    return forgive


def forgiving_init(init: Callable[P, None]) -> Callable[P, None]:
    """Wraps a constructor, so that arguments it does not take go to the object's `_fail` as a mistake."""

    @wraps(init)
    def forgive(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            init(*args, **kwargs)
        except TypeError as error:
            made, *given = cast(tuple[Any, ...], args)
            made._fail(
                Mistake(user_place(), str(error).replace(".__init__", "")), given[0] if given else kwargs.get("name")
            )

    return forgive


def _unsupported(message: str) -> Callable[..., Any]:
    @forgiving
    def refuse(self: "Operand", *_: Any, **__: Any) -> None:
        self._value()
        raise InvalidArtifact(message)

    return refuse


def _operator(op: str, flipped: bool = False) -> Callable[[Any, Any], "Expr"]:
    return forgiving(lambda self, other: apply(op, (other, self) if flipped else (self, other)))


class Operand:
    """Any f3 object that may appear in an expression. All but Expr report a mistake when used as a value."""

    __add__, __radd__ = _operator("add"), _operator("add", flipped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", flipped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", flipped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", flipped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", flipped=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __lt__, __gt__ = _operator("lt"), _operator("lt", flipped=True)
    __le__, __ge__ = _operator("le"), _operator("le", flipped=True)
    __xor__ = __rxor__ = _unsupported("^ does not work on an expression; use ** for a power, or != for exclusive or")
    __lshift__ = __rshift__ = _unsupported("<< and >> do not work on an expression; multiply or divide")
    __round__ = __ceil__ = __trunc__ = _unsupported(NOT_A_NUMBER_YET)
    __call__ = _unsupported("a value is not a function; leave out the parentheses")
    __hash__ = object.__hash__

    def _value(self) -> "Expr":
        raise NotImplementedError

    @forgiving
    def __sub__(self, other: Any) -> "Expr":
        left = as_expr(self)
        return apply("seconds_between" if left.nodes[0].type == "time" else "sub", (left, other))

    @forgiving
    def __rsub__(self, other: Any) -> "Expr":
        return Operand.__sub__(as_expr(other), self)

    @forgiving
    def __eq__(self, other: Any) -> "Expr":  # type: ignore[override]
        if other is None:
            raise InvalidArtifact("nothing equals None; use is_null()")
        return apply("eq", (self, other))

    def __ne__(self, other: Any) -> "Expr":  # type: ignore[override]
        return cast(Expr, ~(self == other))

    def __floordiv__(self, other: Any) -> "Expr":
        return cast(Expr, (self / other).floor())

    def __rfloordiv__(self, other: Any) -> "Expr":
        return cast(Expr, (other / self).floor())

    @forgiving
    def __floor__(self) -> "Expr":
        return apply("floor", (self,))

    @forgiving
    def __pos__(self) -> "Expr":
        return as_expr(self)

    @forgiving
    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = _NUMPY_METHODS.get(function.__name__, function.__name__)
        exprs = [as_expr(operand) for operand in operands]
        if method == "__call__" and not options:
            if name in _NUMPY_OPERATORS:
                return getattr(operator, _NUMPY_OPERATORS[name])(*exprs)
            if name in OPERATIONS and OPERATIONS[name].method:
                return apply(name, exprs)
        raise InvalidArtifact(
            f"NumPy's {name} does not work on an expression; {choose_from(name, exprs[0]._methods())}"
        )

    @forgiving
    def __invert__(self) -> "Expr":
        return apply("not", (self,))

    @forgiving
    def __neg__(self) -> "Expr":
        return apply("sub", (0, self))

    @forgiving
    def __abs__(self) -> "Expr":
        return apply("abs", (self,))

    def __bool__(self) -> bool:
        note_misuse(PYTHON_LOGIC)
        return True

    def __float__(self) -> float:
        note_misuse(NOT_A_NUMBER_YET)
        return 1.0

    def __int__(self) -> int:
        return int(float(self))

    def __getitem__(self, index: Any) -> Any:
        return self._column(index)

    @forgiving
    def _column(self, index: Any) -> "Expr":
        expr = self._value()
        if len(expr.nodes) == 1 or type(index) is not int or not 0 <= index < len(expr.nodes):
            raise InvalidArtifact("[] picks one column of last_n() or top_k(), by a number from 0 to their last")
        return Expr((expr.nodes[index],), expr.specs)

    def __iter__(self) -> Iterator[Any]:
        yield _not_a_list(self)

    def __contains__(self, _: object) -> bool:
        return bool(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name.endswith("_"):  # Python and notebooks probe for such hooks.
            raise AttributeError(name)
        return self._attribute(name)

    @forgiving
    def _attribute(self, name: str) -> Any:
        methods, instead = self._methods(), CALLED_HERE.get(name, "")
        way_out = f"use {instead}" if instead.partition("(")[0] in methods else choose_from(name, methods)
        raise InvalidArtifact(f"no method {name!r}; {way_out}")

    def _methods(self) -> list[str]:
        return [name for name in dir(type(self)) if not name.startswith("_")]


_not_a_list = _unsupported(
    "an expression cannot be iterated; pick a column with [0], or use Model(each=...) for a list"
)


class Expr(Operand):
    """One value for each triggering event; a few of them after `last_n` or `top_k`."""

    def __init__(self, nodes: tuple[Node, ...], specs: tuple[SourceSpec, ...] = ()) -> None:
        self.nodes = nodes
        self.specs = specs

    def _value(self) -> "Expr":
        return self

    def declared_by(self, spec: SourceSpec) -> "Expr":
        return Expr(self.nodes, (*self.specs, spec))

    def _attribute(self, name: str) -> Any:
        if name in OPERATIONS and OPERATIONS[name].method:
            return partial(_call_method, name, self)
        return super()._attribute(name)

    def _methods(self) -> list[str]:
        return ["clip", "isin"] + [name for name, operation in OPERATIONS.items() if operation.method]

    @forgiving
    def clip(self, low: Any = None, high: Any = None) -> "Expr":
        """The nearest value from `low` to `high`. Either may be left out."""
        if isinstance(low, Real) and isinstance(high, Real) and high < low:
            raise InvalidArtifact(f"clip({low}, {high}) has its bounds the wrong way round")
        raised = apply("as_number", (self,)) if low is None else apply("at_least", (self, low))
        return raised if high is None else apply("at_most", (raised, high))

    @forgiving
    def isin(self, values: Iterable[Any]) -> "Expr":
        if isinstance(values, str):
            raise InvalidArtifact(f"isin takes a list of values; write [{values!r}]")
        distinct = {scalar(value) for value in _listed(values)}
        if None in distinct:
            raise InvalidArtifact("nothing equals None or NaN; leave it out of isin, and add | x.is_null()")
        return apply("isin", (self,), (tuple(sorted(distinct, key=repr)),))


class Broken(Expr):
    """Stands in for whatever could not be built, and lets the rest of the file run."""

    def __init__(self, mistake: Mistake) -> None:
        self.mistake = mistake

    def _value(self) -> Expr:
        raise Invalid(self.mistake)

    def _attribute(self, name: str) -> Any:
        return self


@forgiving
def _call_method(op: str, first: Expr, /, *args: Any, **kwargs: Any) -> Expr:
    operation = OPERATIONS[op]
    others = len(operation.takes) - 1
    named = operation.defaults | dict(zip(operation.params, args[others:], strict=False)) | kwargs
    if not others <= len(args) <= others + len(operation.params) or named.keys() != operation.params.keys():
        raise InvalidArtifact(f"write it as x.{op}({', '.join(['value'] * others + list(operation.params))})")
    return apply(op, (first, *args[:others]), tuple(_plain(named[name]) for name in operation.params))


def apply(op: str, operands: Iterable[Any], params: tuple[Any, ...] = ()) -> Expr:
    """The operation on each column of the operands, where a single column stands for any number."""
    exprs = [as_expr(operand) for operand in operands]
    width = max((len(expr.nodes) for expr in exprs), default=1)
    if any(len(expr.nodes) not in (1, width) for expr in exprs):
        raise InvalidArtifact("cannot combine lists of values of different lengths")
    nodes = (make_node(op, tuple(e.nodes[i % len(e.nodes)] for e in exprs), params) for i in range(width))
    return Expr(tuple(nodes), tuple({id(spec): spec for expr in exprs for spec in expr.specs}.values()))


def as_expr(value: Any) -> Expr:
    if isinstance(value, Operand):
        return value._value()
    if isinstance(value, datetime):
        moment = value if value.tzinfo else value.replace(tzinfo=UTC)
        return Expr((make_node("const", (), ("time", (moment - EPOCH) // timedelta(microseconds=1))),))
    constant = scalar(value)
    return Expr((make_node("const", (), (type_of_scalar(constant), constant)),))


def scalar(value: Any) -> bool | int | float | str | None:
    """Normalises a constant, so that `x > 1` and `x > 1.0` are the same node."""
    value = _plain(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        if len(value) > MAX_TEXT:
            raise InvalidArtifact(f"the text {value!r:.40} is over {MAX_TEXT:,} characters long; test a part of it")
        value.encode()  # Raises for half of a surrogate pair.
        return str.__str__(value)
    if isinstance(value, Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise InvalidArtifact("a whole number must fit in 64 bits; write a larger one as a float, like 1e20")
        return int(value)
    if isinstance(value, Real):
        number = float(value)
        if math.isinf(number):
            raise InvalidArtifact("infinity is not a value; use a large number, or leave the bound out")
        return None if math.isnan(number) else int(number) if number.is_integer() and abs(number) < 2**53 else number
    raise InvalidArtifact(f"cannot use {type(value).__name__} {value!r:.60} as a value; use a field, number or text")


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays, and ranges, as Python's own."""
    if isinstance(value, Operand):
        value._value()
        raise InvalidArtifact("a constant is needed here, not an expression")
    return value.tolist() if hasattr(value, "tolist") else _listed(value) if isinstance(value, range) else value


def _listed(values: Iterable[Any]) -> list[Any]:
    listed = list(islice(values, MAX_CHOICES + 1))
    if len(listed) > MAX_CHOICES:
        raise InvalidArtifact(f"the list has over {MAX_CHOICES:,} values; use f3.hash(), or keep them in a Table")
    return listed
