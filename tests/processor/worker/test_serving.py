import time
from urllib.error import HTTPError
from urllib.request import urlopen

import orjson
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from prometheus_client.parser import text_string_to_metric_families

import f3
from benchmarks import ads
from f3.artifacts.catalogue.catalogue import record_of
from f3.artifacts.dsl.loading import load
from f3.planner.runtime.engine import Engine
from f3.processor.kafka.reading import read_all
from f3.processor.kafka.topics import Topics
from f3.processor.releases.commands.publishing import publish
from f3.processor.releases.commands.rollbacks import retire
from tests.processor.worker.shop import HOUR, now
from tests.support.serving import IMPATIENT, assert_right, message_of, metric


def test_ads_200_equals_its_reference_through_twelve_partitions_and_two_workers(deployment, tmp_path):
    topic, table = deployment.create("ads", 12), ads.events(20_000, seed=1)
    (tmp_path / "features.py").write_text(ads.definitions(200).replace('"ad-events"', repr(topic)))
    assert all(verdict.ok for verdict in publish(deployment.settings, load([tmp_path / "features.py"])))
    for row in table.to_pylist():
        deployment.producer.produce(topic, orjson.dumps(row), row["user_id"])
    deployment.producer.flush()
    deployment.start(), deployment.start()
    found, expected = deployment.vectors(len(table), "ranker"), ads.Reference(table, 200)
    assert found["e0"].names == tuple(ads.names(200))
    assert not any(expected.mismatches(row, found[f"e{row}"].rows[0]) for row in range(0, len(table), 101))


def test_features_come_change_and_go_under_load_and_the_others_never_notice(deployment, shop):
    shop = shop().publish_all_of()
    o = shop.source
    deployment.start(), deployment.start()
    versions = [o.by("user").window("30m").mean(o.price), o.by("user", "ad").window("5h").max(o.price)]
    ends = []  # For each version, how many events had been served once it had served some.
    with shop.traffic():
        shop.until_served()
        for number, value in enumerate(versions, start=1):
            deployment.publish(f3.Feature("passing", value), accept_shift="a test")
            deployment.until_serving(f"passing@{number}")
            ends.append(len(shop.events) + 30)
            deployment.until(lambda: len(shop.events) >= ends[-1])
            shop.until_served()
        retire(deployment.settings, "passing")
        deployment.until(lambda: all(worker.progress().served.feature_count == 2 for worker in deployment.workers))
    shop.send(50)
    found = deployment.vectors(len(shop.events))
    widths = [len(found[event.id].names) for event in shop.events]
    came, went = widths.index(3), len(widths) - widths[::-1].index(3)
    assert widths == [2] * came + [3] * (went - came) + [2] * (len(widths) - went)  # All switch at one event.
    first, second = ([*shop.features, f3.Feature("passing", value)] for value in versions)
    assert_right(found, first, shop.events[: ends[0]], every=20)
    assert_right({event.id: found[event.id] for event in shop.events[went - 3 :]}, second, shop.events, every=2)
    assert_right({event.id: found[event.id] for event in shop.events[came : came + 1]}, first, shop.events)


def bad_records(good):
    """By the words that their reasons must have."""
    key, value = record_of(good)

    def changed(change):
        content = orjson.loads(value)
        change(content, content["graph"]["nodes"], content["graph"]["outputs"][0])
        return orjson.dumps(content)

    def ill_typed(content, nodes, output):
        text = next(id for id, (_, _, params) in nodes.items() if "user" in params)
        nodes[output] = ["log1p", [text], []]

    return key, {
        "corrupt": value[: len(value) // 2],
        "cycle": changed(lambda _, nodes, output: nodes[output][1].append(output)),
        "wrongly hashed": changed(lambda _, nodes, output: nodes[output].__setitem__(0, "min")),
        "newer format": changed(lambda content, *_: content.update(format_version=2)),
        "log1p": changed(ill_typed),
    }


def compact(deployment, is_done):
    config = {"segment.ms": "100", "min.cleanable.dirty.ratio": "0.01"}
    entries = [ConfigEntry(*entry, incremental_operation=AlterConfigOpType.SET) for entry in config.items()]
    topic = deployment.topics.artifacts
    resource = ConfigResource("topic", topic, incremental_configs=entries)
    deployment.admin.incremental_alter_configs([resource])[resource].result()

    def has_compacted():
        time.sleep(0.15)
        deployment.send_raw(topic, ("nothing", None))  # Rolls the segment.
        return is_done(read_all(deployment.settings, topic))

    deployment.until(has_compacted)


@pytest.mark.parametrize("version", [1, 2], ids=["over the live version", "as the next version"])
def test_bad_records_are_set_aside_while_the_last_good_version_serves_even_after_compaction(
    deployment, shop, caplog, version
):
    shop = shop()
    victim = f3.Feature("victim", shop.source.by("user").window("1h").max(shop.source.price))
    shop.publish_all_of(victim)
    first = deployment.start()
    deployment.until_serving("victim@1", "m@1")
    plan = first.progress().served.id
    key, records = bad_records(victim.compile().revised(version=version))
    for reason, value in records.items():
        caplog.clear()
        deployment.send_raw(deployment.topics.artifacts, (key, value))
        deployment.until(lambda: "set aside" in caplog.text)
        assert f"victim@{version}" in caplog.text
        assert reason in caplog.text
        shop.send(20)
    deployment.until(lambda: metric("f3_set_aside_artifacts") == 1)
    shop.check()
    deployment.stop(first)

    compact(deployment, lambda kept: [record.key() for record in kept].count(key) == 1)
    second = deployment.start()
    deployment.until_serving("victim@1")
    assert second.progress().served.id == plan
    shop.add("later", shop.source.price * 2)  # A new plan keeps it too.
    deployment.until_serving("victim@1", "later@1")
    shop.send(20)
    assert all("victim" in vector.names for vector in shop.check().values())


def test_after_compaction_the_catalogue_alone_gives_the_same_plan(deployment, shop):
    shop = shop().publish()
    shop.add("sized", shop.declare(size=int).size)  # Registers the source a second time.
    shop.add("retired", shop.source.price + 1)
    retire(deployment.settings, "retired")
    deployment.publish(f3.Feature("spend", shop.source.price), accept_shift="a test")
    first = deployment.start()
    deployment.until_serving("spend@1", "spend@2", "sized@1", "m@1")
    before = read_all(deployment.settings, deployment.topics.artifacts)
    registration = f"source/{shop.topic}".encode()
    assert [record.key() for record in before].count(registration) > 1
    compact(deployment, lambda kept: [record.key() for record in kept].count(registration) == 1)

    namespace = f"{deployment.settings.namespace}-copy"  # With no journal to learn the plan from.
    Topics(deployment.settings.model_copy(update={"namespace": namespace})).ensure()
    kept = read_all(deployment.settings, deployment.topics.artifacts)
    deployment.send_raw(f"{namespace}.artifacts", *((record.key(), record.value()) for record in kept))
    newcomers = deployment.start(), deployment.start(namespace=namespace)
    deployment.until_serving("m@1")
    assert {worker.progress().served.id for worker in newcomers} == {first.progress().served.id}


def test_bad_messages_become_dead_letters_with_their_bytes_origin_and_reason(deployment, shop):
    shop = shop().publish()
    first, last = shop.more(2)
    ahead = orjson.dumps({"ts": now() + 367 * 24 * HOUR})
    bad = {"unparseable": b'{"ts": 1\xff', "tombstone": None, "no usable time": b"{}", "ahead of the clock": ahead}
    deployment.send_raw(shop.topic, (b"k", message_of(first)), *((b"k", value) for value in bad.values()))
    deployment.send([last])
    worker = deployment.start()
    shop.check()
    letters = deployment.records(deployment.topics.dead_letters, len(bad))
    for offset, ((reason, sent), (headers, key, value)) in enumerate(zip(bad.items(), letters, strict=True), 1):
        assert (key, value, headers.pop("f3.reason").partition(":")[0]) == (b"k", sent, reason)
        assert headers == {"f3.format": "1", "f3.topic": shop.topic, "f3.partition": "0", "f3.offset": str(offset)}
    assert worker.progress().next_offset(shop.topic, 0) == 6


def status(url):
    try:
        return urlopen(url).status
    except HTTPError as error:
        return error.code


def test_a_worker_shows_its_health_and_its_counts_and_drains_on_sigterm(deployment, shop, cli):
    shop = shop().publish()
    shop.send(100)
    shop.event(shop.clock + 1, price="free")
    deployment.send([*shop.events[:3], shop.events[-1]])
    deployment.send_raw(shop.topic, (None, b"?"))
    # It is never killed, and on a busy machine short timeouts would cost it a transaction.
    worker = deployment.spawn(cli, env=dict.fromkeys(IMPATIENT, 60_000))
    worker.wait_for_log("has its metrics at")
    assert (status(f"{worker.url}/live"), status(f"{worker.url}/other")) == (200, 404)
    worker.wait_until(lambda: status(f"{worker.url}/ready") == 200)
    deployment.vectors(101)

    def totals():
        families = text_string_to_metric_families(urlopen(f"{worker.url}/metrics").read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {name: sum(sample.value for sample in samples if sample.name == f"f3_{name}") for name in expected}

    expected = {"vectors_total": 101, "ingested_messages_total": 105, "duplicate_events_total": 3}
    expected |= {"dead_letters_total": 1, "ill_typed_values_total": 1, "late_events_total": 0}
    expected |= {"plan_features": 2, "owned_shards": 12, "source_lag_events": 0, "broker_up": 1, "restoring": 0}
    worker.wait_until(lambda: totals() == expected)

    shop.events[-1].fields["price"] = None
    with shop.traffic():
        shop.until_served()
        assert worker.stop() == 0
    assert "abandoned" not in worker.log
    assert list((cli.folder / "state").rglob("*.snapshot"))
    deployment.start("state")
    shop.check()


def test_events_that_trigger_nothing_are_not_undone_and_run_again(deployment, shop, monkeypatch):
    undone_from, forget = [], Engine.forget
    shop = shop()
    shop.model = f3.Model("m", shop.features, on=shop.source, where=shop.source.price > 1000, key="user")
    shop.publish()
    worker = deployment.start()
    deployment.until_balanced()
    monkeypatch.setattr(Engine, "forget", lambda engine, order: (undone_from.append(order), forget(engine, order)))
    for _ in range(5):
        shop.send(10)
        deployment.until(lambda: worker.progress().next_offset(shop.topic, 0) == len(shop.events))
    deployment.send([shop.event(shop.clock + 1, price=2000.0)])
    assert_right(deployment.vectors(1), shop.features, shop.events)
    assert not undone_from
