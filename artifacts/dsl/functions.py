"""Operations that read best as functions."""

from typing import Any

from f3.artifacts.dsl.expression import Expr, apply, forgiving, scalar
from f3.artifacts.dsl.windows import as_condition


@forgiving
def when(condition: Expr, then: Any, otherwise: Any = None) -> Expr:
    """`then` where the condition is true; `otherwise` where it is false or null."""
    return apply("when", (as_condition(condition), then, otherwise))


@forgiving
def hash(*values: Any, buckets: int) -> Expr:
    """A number from 0 to `buckets - 1` that never changes for the same values. Null if any of them is."""
    return apply("hash", values, (scalar(buckets),))


@forgiving
def smoothed_rate(hits: Expr, trials: Expr, *, prior: Expr | float, weight: Expr | float) -> Expr:
    """`hits / trials`, as if there had been `weight` more trials at the `prior` rate."""
    return (hits + apply("mul", (prior, weight))) / (trials + weight)
