"""Wrong clocks, replays, late uploads and unordered tables on real Kafka. The merge alone has its own, wider tests."""

import math
import random
import time

import numpy as np
import pytest

import f3
from f3.processor import clock as clock_module
from f3.processor.clock import Clock
from f3.processor.journal import activity
from f3.processor.kafka.reading import read_all
from f3.processor.releases.commands.status import read_status
from f3.processor.releases.commands.workers import read_workers
from tests.processor.journal import untidy
from tests.processor.worker.shop import DAY, HOUR, MINUTE, SECOND, now
from tests.support.reference import Event
from tests.support.serving import assert_right, message_of, metric


@pytest.mark.parametrize("seed", range(2))
def test_untidy_traffic_gets_vectors_that_are_right_for_what_had_arrived_or_null(deployment, seed):
    partitions = {"orders": [[], [], []], "visits": [[], []], "people": [[], []]}
    for name, own in partitions.items():
        deployment.create(name, len(own))
    names = (*untidy.WINDOWS, "age")
    deployment.publish(*untidy.definitions(names, deployment.prefix))
    deployment.start(), deployment.start()
    deployment.until_serving("m@1")
    deployment.until_balanced()
    traffic, done, triggers = untidy.Traffic(random.Random(seed), now(), partitions), 0, set()
    for _ in range(30):
        traffic.now = now()
        traffic.act()
        for message in traffic.sent[done:]:  # One at a time, so that it is plain what had arrived.
            message.deleted = False
            event = Event(deployment.prefix + message.topic, message.time, message.fields, message.id)
            deployment.send([event], message.partition)
            triggers |= {message.id} if message.topic == "orders" else set()
            place = event.topic, message.partition
            deployment.until(
                lambda place=place, end=message.offset + 1: all(
                    (progress := one.progress()).next_offset(*place) == end and not progress.inputs["held"].any()
                    for one in deployment.workers
                )
            )
        done = len(traffic.sent)
    found, arrived = deployment.vectors(len(triggers)), untidy.without_repeats(traffic.sent)
    for index, trigger in enumerate(arrived, 1):
        for name in names if trigger.topic == "orders" else ():
            value, right = found[trigger.id][name], untidy.right_value(name, trigger, arrived[:index])
            is_excused = math.isnan(right) or untidy.may_be_null(name, trigger, arrived[:index], {}, now())
            assert value == right or (math.isnan(value) and is_excused), (name, trigger)


@pytest.mark.parametrize("skew", [59 * MINUTE, -3 * MINUTE], ids=["ahead", "behind"])
def test_a_backlog_with_events_whose_clocks_were_wrong_gives_right_values_to_the_rest(deployment, shop, skew):
    shop, start = shop(2, grace="1m").publish(), now() - DAY
    for number in range(200):
        sent_at = start + number * MINUTE
        keys = {"user": "odd", "ad": "odd"} if number in (50, 52) else {"user": f"u{number % 3}", "ad": "a"}
        event = shop.event(sent_at + (skew if number in (50, 52) else 0), **keys)
        deployment.producer.produce(shop.topic, message_of(event), partition=number % 2, timestamp=sent_at // 1000)
    assert not deployment.producer.flush(60)
    deployment.start()
    found = deployment.vectors(200)
    assert_right({id: found[id] for id in found.keys() - {"e50", "e52"}}, shop.features, shop.events)


def test_a_source_that_runs_hours_behind_sees_whole_windows_of_a_live_one(deployment, shop):
    shop, topic = shop(grace="1m"), deployment.create("visits")
    visits = f3.Source(topic, time="ts", time_unit="us", grace="1m", fields={"user": str})
    shop.publish_all_of(f3.Feature("visits", visits.by("user").window("10m").count()))
    live = [Event(topic, now() - minutes * MINUTE, {"user": "u"}) for minutes in reversed(range(300))]
    deployment.send(live)
    worker = deployment.start()
    deployment.until(lambda: worker.progress().watermark_us(topic) > live[-3].time)
    deployment.send([shop.event(now() - 3 * HOUR + number * MINUTE, user="u") for number in range(20)])
    assert_right(deployment.vectors(20), shop.features, live + shop.events)
    assert not read_all(deployment.settings, deployment.topics.late)


def test_a_trigger_sees_the_latest_of_all_rows_that_a_table_had_in_any_order(deployment, shop):
    shop, topic, start = shop(), deployment.create("people", 2), now() - DAY
    people = f3.Table(topic, key="user", time="ts", time_unit="us", fields={"age": int})
    shop.publish_all_of(f3.Feature("age", people.at(shop.source.user).age))
    days = [0.9, 0.8, -3, -1, -1, -2]
    rows = [
        Event(topic, start + int(day * DAY), {"user": f"u{u}", "age": age})
        for age, day in enumerate(days)
        for u in range(30)
    ]
    deployment.send(rows)
    deployment.send([shop.event(start + number) for number in range(30)])
    deployment.start()
    assert {vector["age"] for vector in deployment.vectors(30).values()} == {4}


@pytest.mark.parametrize("error_us", [-800 * DAY, 3 * HOUR], ids=["slow", "fast"])
def test_a_workers_wrong_clock_changes_nothing(deployment, shop, monkeypatch, error_us):
    shop = shop(grace="1m").publish()
    monkeypatch.setattr(clock_module, "_correction_ms", 0)
    monkeypatch.setattr(Clock, "wall_us", lambda _: now() + error_us)
    worker = deployment.start()
    for ahead in (0, 0, 2 * HOUR, 2 * HOUR, 0, 0):
        deployment.send([shop.event(now() + ahead, user="u")])
        shop.check()
    assert worker.progress().watermark_us(shop.topic) <= now() + SECOND
    stamps = [record.timestamp()[1] * 1000 for record in read_all(deployment.settings, deployment.topics.journal)]
    assert max(abs(np.array([*stamps, read_workers(deployment.settings)[0].at_ms * 1000]) - now())) < 10 * MINUTE
    assert not read_all(deployment.settings, deployment.topics.late)


def test_the_status_and_a_metric_say_when_a_field_has_vanished_and_when_a_source_is_quiet(
    deployment, shop, monkeypatch
):
    shop = shop().publish()
    deployment.start()

    def warned(text):
        return any(text in warning for warning in read_status(deployment.settings).warnings)

    monkeypatch.setattr(activity, "LEAST_ARRIVALS", 2)
    shop.send(100)
    deployment.vectors(100, linger=0)
    deployment.send([shop.event(shop.clock + number, price=None) for number in range(100)])
    deployment.until(lambda: warned("'price' has all but vanished"))
    assert [metric("f3_field_vanished", topic=shop.topic, field=field) for field in ("price", "user")] == [1, 0]
    monkeypatch.setattr(activity, "LEAST_QUIET_US", 0), monkeypatch.setattr(activity, "PAUSES_PER_QUIET", 1)
    deployment.until(lambda: warned("has gone quiet") and metric("f3_source_quiet", topic=shop.topic))
    monkeypatch.undo()
    shop.send(100)
    deployment.until(lambda: not warned("quiet") and not warned("vanished"))


def test_a_source_that_is_deleted_leaves_nulls_and_holds_up_no_model(deployment, shop):
    shop, topic = shop(), deployment.create("visits", 2)
    visits = f3.Source(topic, time="ts", time_unit="us", fields={"user": str})
    shop.publish_all_of(f3.Feature("visits", visits.by("user").window("1h").count()))
    deployment.start()
    shop.send(5)
    assert deployment.vectors(5)["e4"]["visits"] == 0
    deployment.delete(topic)
    time.sleep(1)  # The worker trusts for a moment what it last heard of the topic.
    shop.send(5)
    last = deployment.vectors(10)["e9"]
    assert np.isnan(last["visits"]) and last["count"] > 0


def test_a_source_with_a_long_wait_keeps_back_no_other_sources_marks(deployment, shop):
    waiting, quick = shop(name="a", wait="50m"), shop(2, name="b").publish()
    deployment.publish(f3.Model("waiting", [f3.Feature("price", waiting.source.price)], on=waiting.source))
    worker = deployment.start()
    deployment.send([waiting.event(now())])
    deployment.until(lambda: worker.progress().next_offset(waiting.topic, 0))
    quick.send(10, partition=0)
    quick.check()
