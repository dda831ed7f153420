"""Plans that do a part of another's work, and give the same values for that part."""

from collections.abc import Callable, Collection
from dataclasses import replace

from f3.planner.compile.plan import ModelOutput, Pass, Plan, plan_inputs, plan_pass
from f3.planner.compile.terms import StoreKey, constant


def stores_read_by(output: ModelOutput) -> set[StoreKey]:
    return {answer.view.params.store for answer in output.answers}


def outputs_of(plan: Plan) -> dict[str, ModelOutput]:
    """By model."""
    return {output.layout.model: output for one in plan.passes for output in one.outputs}


def without_models(plan: Plan, models: Collection[str]) -> Plan:
    """Keeps every store up to date, but computes no vector of these models."""
    if not any(layout.model in models for layout in plan.layouts):
        return plan
    return _narrowed(plan, plan.stores, lambda output: None if output.layout.model in models else output)


def without_stores(plan: Plan, stores: Collection[StoreKey]) -> Plan:
    """Lacks these stores, and the models that read them."""
    if not stores:
        return plan
    left_out = {name for name, output in outputs_of(plan).items() if not stores_read_by(output).isdisjoint(stores)}
    kept = [key for key in plan.stores if key not in stores]
    narrowed = _narrowed(plan, kept, lambda output: None if output.layout.model in left_out else output)
    return replace(narrowed, left_out=frozenset(left_out))


def only_model(plan: Plan, model: str, as_nulls: bool = False) -> Plan:
    """Has one model, if the plan has it, and the stores that it reads. With `as_nulls`, it computes no column."""
    own = outputs_of(plan).get(model)
    if own and as_nulls:
        own = replace(own, columns=[constant(None)] * len(own.columns), answers=set())
    return _narrowed(plan, stores_read_by(own) if own else (), lambda one: own if one.layout.model == model else None)


def _narrowed(plan: Plan, kept: Collection[StoreKey], choose: Callable[[ModelOutput], ModelOutput | None]) -> Plan:
    stores = {key: plan.stores[key] for key in kept}
    passes: list[Pass] = []
    for one in plan.passes:
        outputs = [chosen for output in one.outputs if (chosen := choose(output))]
        if list(map(id, outputs)) == list(map(id, one.outputs)):
            passes.append(one)
        elif outputs:
            passes.append(plan_pass(one.topic, one.each, one.where, outputs, stores, 1))
    return replace(
        plan,
        stores=stores,
        passes=passes,
        inputs_by_topic=plan_inputs(plan.sources, stores, passes),
        whole=plan.whole or plan,
    )
