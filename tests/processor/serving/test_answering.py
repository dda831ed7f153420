"""Requests against the engine's own vectors, with no broker."""

import random

import numpy as np
import orjson
import pytest

import f3
from f3.artifacts.dsl.loading import compile_all
from f3.planner.batches import Assignment, Expired
from f3.planner.compile.history import Gaps
from f3.planner.compile.plan import build_plan, for_requests
from f3.planner.opcodes import NEVER
from f3.processor.serving.answering import Answerer
from f3.processor.serving.errors import Refused
from f3.processor.task.state import State, StateSpec
from tests.support.engines import batch_of, feature_set_of, run
from tests.support.random_features import MINUTE, START, aggregates, everything, named, random_events, sources
from tests.support.reference import Event
from tests.support.serving import message_of

orders, visits, people = sources()
FEATURES = everything(orders, visits, people)
BY_OFFER = named(
    aggregates(orders.by(shop=orders.offers.shop).window("2h"), orders)
    | {"bid": orders.offers.bid * orders.by("user").window("1h").count(), "age": people.at(orders.user).age}
)
EVERY_SHARD = np.ones(1, bool)


class Server:
    def __init__(self, model, shard_key=None, owned=EVERY_SHARD):
        plan = for_requests(build_plan(feature_set_of(model), shard_key))
        self.state, self.owned = State(StateSpec(plan, ()), {}), owned
        self.answerer = Answerer(plan.passes[0], self.state, owned)

    def absorb(self, events, start, end):
        batch = batch_of(self.state.engine.plan.sources, events, start, end)
        for topic, own in batch.items():
            self.state.seen[topic].fresh(own.table)
        assert not list(self.state.engine.run(batch, Assignment(self.owned, np.full(len(self.owned), NEVER))))
        self.answerer.refresh({}, {})

    def ask(self, *requests):
        return self.answerer.compute(requests, START)


def request_of(event):
    return orjson.loads(message_of(event))


@pytest.mark.parametrize(("seed", "features", "each"), [(0, FEATURES, None), (1, BY_OFFER, "offers")])
def test_a_request_gets_the_vector_of_the_next_event_whatever_is_asked_beside_it(seed, features, each):
    draw, events = random.Random(seed), random_events(seed, 700)
    model = f3.Model("m", features, on=orders, each=each)
    expected, server, absorbed = run(model, events), Server(model), 0
    for index in sorted(draw.sample(sorted(expected), 90)):
        server.absorb(events, absorbed, index)
        request = request_of(events[index])
        np.testing.assert_array_equal(server.ask(request).values, expected[index])
        others = [request_of(events[at]) | {"id": None} for at in draw.sample(sorted(expected), draw.choice([2, 150]))]
        together = server.ask(*others, request).values
        np.testing.assert_array_equal(together[len(together) - len(expected[index]) :], expected[index])
        server.absorb(events, index, absorbed := index + 1)
        np.testing.assert_array_equal(server.ask(request).values, expected[index], "its id has arrived")


def test_a_request_is_answered_by_the_server_that_holds_its_shard_and_refused_by_the_others():
    events = random_events(2, 400)
    model = f3.Model("m", named(aggregates(orders.by("user").window("3h"), orders)), on=orders)
    whole, parts = Server(model), [Server(model, "user", np.arange(12) % 3 == part) for part in range(3)]
    for server in (whole, *parts):
        server.absorb(events, 0, len(events))
    for user in ("busy", *(f"u{number}" for number in range(25))):
        request, answers = {"user": user, "ts": events[-1].time}, []
        for server in parts:
            try:
                answers.append(server.ask(request).values)
            except Refused as refusal:
                assert refusal.status == 421
        np.testing.assert_array_equal(answers, [whole.ask(request).values])


ask = f3.Request("ask", time_unit="us", fields={"user": str, "cart": {"total": float}, "offers": [{"bid": float}]})
SMALL = named({"count": orders.by("user").window("1h").count(), "total": ask.cart.total, "bid": ask.offers.bid})


@pytest.fixture
def small():
    server = Server(f3.Model("m", SMALL, on=ask, each=ask.offers))
    server.absorb([Event("orders", START - MINUTE, {"user": "7"}, "a")], 0, 1)
    return server


def test_values_are_read_by_the_rules_for_events_and_those_of_the_wrong_type_are_named(small):
    good = small.ask({"user": 7, "cart": {"total": "2.5"}, "offers": [{"bid": 1}]})
    assert (good.values.tolist(), good.ill_typed) == ([[1, 2.5, 1]], [])
    bad = small.ask({"user": "7", "cart": 3, "offers": [{"bid": "x"}, 5, {"bid": 2.0}]})
    np.testing.assert_array_equal(bad.values, [[1, np.nan, np.nan], [1, np.nan, np.nan], [1, np.nan, 2]])
    assert bad.ill_typed == ["cart.total", "offers[].bid"]
    assert small.ask({"user": "7"}).values.shape == small.ask().values.shape == (0, 3)
    for request, cause in [({"ts": "soon"}, "no usable time"), ({"offers": [{}] * 10_001}, "10,001 items")]:
        with pytest.raises(Refused, match=cause):
            small.ask(request)


def test_windows_that_have_expired_or_reach_into_a_gap_are_null(small):
    request = {"user": "7", "offers": [{"bid": 1}]}
    small.answerer.refresh({}, {"orders": Expired(START + 31 * MINUTE, START - 100 * MINUTE)})
    np.testing.assert_array_equal(small.ask(request, request | {"ts": START + MINUTE}).values[:, 0], [np.nan, 1])
    small.answerer.refresh({"orders": Gaps(START - 30 * MINUTE)}, {})
    np.testing.assert_array_equal(small.ask(request, request | {"ts": START + 31 * MINUTE}).values[:, 0], [np.nan, 1])


def test_a_window_over_requests_is_a_mistake():
    [problem] = compile_all([f3.Feature("asked", ask.by("user").window("1h").count())]).problems
    assert "is a Request, which is not stored" in problem.message
