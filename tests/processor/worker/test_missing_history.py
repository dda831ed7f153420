"""A window is null until f3 has all of its events, and no release turns a live column null."""

import numpy as np
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

import f3
from f3.artifacts.dsl.loading import compile_all
from f3.processor.offline.verify.verifying import verify
from f3.processor.releases.commands.publishing import publish
from f3.processor.releases.commands.status import read_status
from tests.processor.worker.shop import DAY, FIELDS, HOUR, MINUTE, START
from tests.processor.worker.test_history import TRIMMING, load, until_trimmed
from tests.support.reference import Event
from tests.support.serving import assert_right


def with_lost_start(deployment, shop):
    """Returns the 30 events that are lost. The shop keeps the 30 that are left."""
    shop.send(60, gap=MINUTE, partition=0)
    deployment.delete_before(shop.topic, 30)
    lost, shop.events = shop.events[:30], shop.events[30:]
    shop.skipped = len(lost)
    return lost


def test_windows_are_null_until_they_have_left_what_the_topic_lost(deployment, shop):
    shop = shop(2).publish()
    with_lost_start(deployment, shop)
    deployment.start()
    deployment.vectors(30)
    reason = deployment.until(
        lambda: (text := read_status(deployment.settings).names["count"].reason).count("null") and text
    )
    assert "until 2026-01-01T01:31:01Z" in reason and "f3 load" in reason and "since=" in reason
    shop.check_after_loss(shop.events[0])


def test_a_publish_says_with_no_worker_which_features_are_null_until_when_and_the_ways_out(deployment, shop, cli):
    shop = shop(2)
    with_lost_start(deployment, shop)
    (cli.folder / "features.py").write_text(f"""import f3
s = f3.Source({shop.topic!r}, time="ts", time_unit="us", fields={{"user": str, "price": float}})
typo = f3.Source("mistyped", time="ts", fields={{"user": str}})
f3.Feature("count", s.by("user").window("1h").count())
f3.Feature("visits", typo.by("user").window("1h").count())
f3.Feature("price", s.price)
""")
    count, visits = cli.run("publish", "features.py").stdout.splitlines()[-2:]
    assert all(text in count for text in ("count: null", "until 2026-01-01T01:31:01Z", "f3 load", "since="))
    assert "visits: null until topic 'mistyped' exists" in visits


def test_since_says_that_counting_starts_there(deployment, shop):
    shop = shop(2, since="2026-01-01T00:35:00Z").publish()
    with_lost_start(deployment, shop)
    deployment.start()
    found = deployment.vectors(30)
    assert np.isnan([found[event.id].rows for event in shop.events[:4]]).all()
    assert_right(found, shop.features, shop.events[4:])


def test_since_does_not_excuse_the_loss_of_later_events(deployment, shop):
    shop = shop(since="2025-12-01T00:00:00Z").publish()
    with_lost_start(deployment, shop)
    deployment.start()
    shop.check_after_loss(shop.events[0])


def test_since_is_refused_unless_every_window_that_it_changes_is_published_with_it(deployment, shop):
    shop = shop().publish()
    since = f3.Source(shop.topic, time="ts", time_unit="us", id="id", since="2026-01-01", fields=FIELDS)
    count, spend = (
        f3.Feature("count", since.by("user").window("1h").count()),
        f3.Feature("spend", since.by("ad").window("2h").sum(since.price)),
    )
    [verdict] = publish(deployment.settings, compile_all([count]))
    assert verdict.outcome == "rejected" and "also those of spend" in verdict.reason
    deployment.publish(count, spend)


def test_a_compacted_source_is_known_as_one(deployment, shop):
    shop = shop().publish()
    setting = ConfigEntry("cleanup.policy", "compact", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", shop.topic, incremental_configs=[setting])
    deployment.admin.incremental_alter_configs([resource])[resource].result()
    worker = deployment.start()
    shop.send(10)
    shop.check()
    assert worker.progress().losses[shop.topic].is_compacted


@pytest.mark.parametrize("flaw", ["a lost start", "a missing table"])
def test_a_new_version_on_a_new_topic_waits_if_that_turns_out_to_lack_history(deployment, shop, flaw):
    old, new = shop().publish_all_of(), shop(name="requests")
    deployment.start()
    old.send(5)
    old.check()
    with_lost_start(deployment, new)
    table = f3.Table(deployment.prefix + "mistyped", key="user", fields={"age": int})
    value = new.source.by("user").window("1d").count() if flaw == "a lost start" else table.at(old.source.user).age
    own = f3.Feature("own", new.source.price)
    deployment.publish(f3.Feature("count", value), own, f3.Model("other", [own], on=new.source), accept_shift="moved")
    deployment.vectors(30, "other")
    deployment.until(lambda: "--accept-cold count" in read_status(deployment.settings).names["count"].reason)
    old.send(5)
    old.check()


def test_a_load_makes_up_for_what_the_topic_lost(deployment, shop):
    shop = shop().publish()
    older = [Event(shop.topic, START - 3 * HOUR, {"user": "u", "ad": "a", "price": 1.0}, "old")]
    older += with_lost_start(deployment, shop)
    load(shop, older, shop.events[0].time)
    deployment.start()
    assert_right(deployment.vectors(30), shop.features, older + shop.events)


def declare_sizes(shop, window="12h"):
    sized = shop.declare(size=int)
    shop.add("sizes", sized.by("ad").window(window).sum(sized.size))
    shop.deployment.until_serving("sizes@1")


def test_a_new_field_is_read_again_from_the_topic_once_for_all_workers_and_for_later_ones(deployment, shop):
    shop = shop(3).publish_all_of()
    workers = deployment.start(), deployment.start()
    shop.send(300)
    deployment.send(shop.events[-20:])  # Duplicates.
    shop.check(samples=2)
    declare_sizes(shop)
    shop.send(10)
    assert shop.check()["e309"]["sizes"] > 100
    for worker in workers:
        deployment.stop(worker)
    deployment.start()
    shop.send(10)
    shop.check()
    assert verify(deployment.settings, "m", 50).ok


def test_a_new_field_is_null_as_far_as_the_topic_no_longer_reaches(deployment, shop):
    shop = shop().publish_all_of()
    deployment.start()
    shop.send(60, gap=MINUTE)
    shop.check(samples=2)
    deployment.delete_before(shop.topic, 30)
    declare_sizes(shop, "1h")
    shop.send(60, gap=MINUTE)
    found = deployment.vectors(120)
    assert [bool(np.isnan(found[event.id]["sizes"])) for event in shop.events[60:]] == [True] * 30 + [False] * 30
    assert_right({event.id: found[event.id] for event in shop.events[90:]}, shop.features, shop.events)


def test_a_tables_new_field_is_read_again_and_outlives_trimming(deployment, shop):
    shop, topic = shop(), deployment.create("people")

    def people(**fields):
        return f3.Table(topic, key="user", time="ts", time_unit="us", fields=fields).at(shop.source.user)

    shop.publish_all_of(f3.Feature("age", people(age=int).age))
    rows = [Event(topic, START - DAY, {"user": f"u{number}", "age": 1, "height": number}) for number in range(30)]
    deployment.send(rows)
    first = deployment.start(**TRIMMING)
    shop.send(10)
    deployment.vectors(10)
    shop.add("height", people(height=int).height)
    deployment.until_serving("height@1")
    until_trimmed(deployment, shop)
    deployment.stop(first)
    deployment.start()
    deployment.send([shop.event(shop.clock + 1, user="u7")])
    found = deployment.vectors(len(shop.events))
    assert found[shop.events[-1].id]["height"] == 7
    assert not np.isnan([found[event.id]["height"] for event in shop.events[10:]]).any()


@pytest.mark.parametrize("listed", [True, False], ids=["pinned", "unpinned"])
@pytest.mark.parametrize("accepted", [False, True], ids=["waiting", "accepted"])
def test_a_live_column_keeps_its_old_version_until_the_new_one_is_whole(deployment, shop, listed, accepted):
    shop = shop()
    with_lost_start(deployment, shop)

    def publish(window, **options):
        count = f3.Feature("count", shop.source.by().window(window).count())
        deployment.publish(count, f3.Model("m", [count] if listed else None, on=shop.source), **options)

    publish("10m")
    deployment.start()
    assert deployment.vectors(30)["e59"]["count"] == 10
    publish("1h", accept_shift="longer")
    waiting = "m" if listed else "count"
    deployment.until(lambda: "--accept-cold count" in read_status(deployment.settings).names[waiting].reason)
    if accepted:
        publish("1h", accept_shift="longer", accept_cold=["count"])
        deployment.until_serving("count@3", f"m@{3 if listed else 1}")
    shop.send(35, gap=MINUTE)
    np.testing.assert_equal(deployment.vectors(65)["e60"]["count"], np.nan if accepted else 10)
    deployment.until_serving(*([] if accepted else ["count@2", f"m@{2 if listed else 1}"]))
    shop.send(1, gap=MINUTE)
    found = deployment.vectors(66)
    assert found["e95"]["count"] == 60
    assert accepted or not np.isnan([found[f"e{number}"]["count"] for number in range(60, 96)]).any()


@pytest.mark.parametrize("is_running", [False, True], ids=["before the worker starts", "after"])
def test_new_models_get_vectors_for_all_that_was_unread_whenever_they_are_released(deployment, shop, is_running):
    old, new = shop().publish(), shop(2, name="requests")
    worker = deployment.start("state")
    old.send(20)
    old.check(samples=2)
    if not is_running:
        deployment.stop(worker)
    new.clock = old.clock
    new.send(50)
    orders = f3.Feature("orders", old.source.by("user").window("1d").count())
    own = f3.Feature("requests", new.source.by("user").window("1h").count())
    deployment.publish(orders, own, f3.Model("a", [own], on=new.source), f3.Model("b", [orders, own], on=new.source))
    if not is_running:
        deployment.start("state")
    assert_right(deployment.vectors(50, "a"), [own], new.events)
    found = deployment.vectors(50, "b")
    for event in old.events:
        event.id = None
    assert_right(found, [orders, own], old.events + new.events)


def test_a_starting_worker_warms_what_was_released_before_it_reads_the_backlog(deployment, shop):
    shop = shop().publish_all_of()
    worker = deployment.start("state")
    shop.send(100)
    shop.check(samples=2)
    deployment.stop(worker)
    shop.send(100)
    shop.add("week", shop.source.by("user").window("7d").count())
    deployment.start("state")
    assert "week" in shop.check()["e100"].names
