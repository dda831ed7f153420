"""Each aggregate on quiet and busy keys: its growth with the window, and its cost against a sum."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import f3
from benchmarks.bench import Bench
from benchmarks.engines import BATCH, Feed, feature_set_of
from benchmarks.results import EACH, Comparison, Sample, Target, add_ratios
from f3.artifacts.dsl.loading import compile_all
from f3.planner.compile.plan import Plan, build_plan

WINDOW_MS = 100_000_000
TIMED_BATCHES, PATIENCE_SECONDS = 50, 0.1
SOURCE = f3.Source("events", time="ts", fields={"key": int, "price": float, "item": int})
WINDOW = SOURCE.by("key").window(f"{WINDOW_MS // 1000}s")
AGGREGATES = {
    "sum": WINDOW.sum(SOURCE.price),
    "count": WINDOW.count(),
    **{name: getattr(WINDOW, name)(SOURCE.price) for name in ("mean", "min", "max", "var", "std", "zscore")},
    "decayed_sum": WINDOW.decayed_sum(SOURCE.price, "1h"),
    "seconds_since_last": WINDOW.seconds_since_last(where=SOURCE.price > 10),
    "first": WINDOW.first(SOURCE.price),
    "last": WINDOW.last(SOURCE.price),
    "last_n(5)": WINDOW.last_n(SOURCE.price, 5),
    "distinct": WINDOW.distinct(SOURCE.item),
    "quantile": WINDOW.quantile(SOURCE.price, 0.9),
    "top_k(5)": WINDOW.top_k(SOURCE.item, 5),
}


class Traffic(NamedTuple):
    keys: int
    in_window: int  # Events of each key.
    late_share: float = 0  # These trail by up to a thousandth of the window.


QUIET, BUSY, BUSIEST, LATE = "10 in the window, ns", "1,000, ns", "100,000, ns", "100,000, 30% late, ns"
TRAFFIC = {
    QUIET: Traffic(1000, 10),
    BUSY: Traffic(1, 1000),
    BUSIEST: Traffic(1, 100_000),
    LATE: Traffic(1, 100_000, 0.3),
}
GROWTH = "Growth from 1,000 to 100,000"
COSTS = {QUIET: "÷ sum, at 10", BUSIEST: "÷ sum, at 100,000", LATE: "÷ sum, late"}
LOGARITHMIC = 2  # The logarithms differ by 1.67 times, and the smaller window has the processor's cache on its side.


def run(bench: Bench) -> Iterator[Comparison]:
    tables = {figure: _events(traffic) for figure, traffic in TRAFFIC.items()}
    runs = {name: partial(_measure, _plan(value), tables) for name, value in AGGREGATES.items()}
    samples = bench.interleave(runs)
    for figure, cost in COSTS.items():
        add_ratios(samples, cost, figure, "sum")
    limits = {GROWTH: LOGARITHMIC} | dict.fromkeys(COSTS.values(), 10)
    yield Comparison(
        title="One aggregate in the engine: CPU for each event, by the number of events in its key's window",
        samples=samples,
        targets=[Target(subject=EACH, figure=figure, at_most=limit) for figure, limit in limits.items()],
    )


def _plan(value: f3.Expr) -> Plan:
    return build_plan(feature_set_of(compile_all([f3.Model("model", [f3.Feature("value", value)], on=SOURCE)])))


def _events(traffic: Traffic) -> pa.Table:
    random, held = np.random.default_rng(1), traffic.keys * traffic.in_window
    count = held + (1 + TIMED_BATCHES) * BATCH
    delays = random.integers(0, WINDOW_MS // 1000, count) * (random.random(count) < traffic.late_share)
    return pa.table(
        {
            "ts": WINDOW_MS + np.arange(count) * (WINDOW_MS // held) - delays,
            "key": random.integers(0, traffic.keys, count),
            "price": random.lognormal(0, 1, count),
            "item": random.zipf(1.2, count) % 1_000_000,
        }
    )


def _measure(plan: Plan, tables: dict[str, pa.Table]) -> Sample:
    sample = {figure: _nanoseconds(Feed(plan, table), len(table)) for figure, table in tables.items()}
    return sample | {GROWTH: sample[BUSIEST] / sample[BUSY]}


def _nanoseconds(feed: Feed, events: int) -> float:
    """Fills the window and answers one batch off the clock. A slow aggregate gets fewer batches on it."""
    feed.run(events - (1 + TIMED_BATCHES) * BATCH, triggers=False)
    feed.run(BATCH)
    seconds: list[float] = []
    while len(seconds) < TIMED_BATCHES and sum(seconds) < PATIENCE_SECONDS:
        seconds.append(feed.run(BATCH))
    return 1e9 * statistics.fmean(seconds) / BATCH
