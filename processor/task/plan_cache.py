"""Builds each plan once, whichever thread needs it first."""

import gc
from threading import Lock

from f3.artifacts.catalogue.feature_set import FeatureSet
from f3.artifacts.gc_pause import gc_paused
from f3.planner.compile.plan import Plan, build_plan
from f3.planner.runtime.engine import compile_kernels
from f3.processor import metrics
from f3.processor.journal.served import Served

PLANS_KEPT = 3


class PlanCache:
    def __init__(self) -> None:
        self._building = Lock()
        self._built: dict[str, Plan] = {}  # By the id of what they serve, oldest first.

    def of(self, served: Served, previous: Plan | None = None, feature_set: FeatureSet | None = None) -> Plan:
        """Raises F3Error if it cannot be served.

        `previous` makes it quicker to switch to from there. `feature_set` is what is served, if that is at hand.
        """
        if plan := self._built.get(served.id):
            return plan
        with self._building:
            if served.id not in self._built:
                with metrics.PLAN_REBUILD.time(), gc_paused():
                    plan = build_plan(feature_set or served.feature_set, served.activation.shard_key, previous)
                    gc.freeze()  # Or every full collection would scan the graph, and stall the vectors.
                compile_kernels(plan)
                self._built = dict([*self._built.items(), (served.id, plan)][-PLANS_KEPT:])
            return self._built[served.id]
