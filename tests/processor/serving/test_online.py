"""What a request sees, on real Kafka."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

import f3
from f3.processor.serving import lag
from tests.processor.serving.conftest import Served
from tests.processor.worker.shop import DAY, HOUR, MINUTE, START, Shop, now
from tests.support.brokers import Broker, fresh_settings
from tests.support.processes import Commands


def test_a_request_model_needs_no_topic_keeps_only_its_own_state_and_nulls_what_has_expired(deployment):
    shop, ask = Shop(deployment), f3.Request(deployment.create("ask"), time_unit="us", fields={"user": str})
    deployment.send_raw(deployment.prefix + "ask", (b"", b"a topic of this name is never read"))
    deployment.send([shop.event(START + at, user="ann") for at in (0, MINUTE, DAY, DAY + MINUTE)])
    deployment.publish(*shop.features, f3.Model("profile", shop.features[:1], on=ask))
    worker = deployment.start()
    with f3.Online("profile", settings=deployment.settings) as online:
        answer = online.features([{"user": "ann", "ts": START + at} for at in (DAY + HOUR, DAY + MINUTE, MINUTE)])
        np.testing.assert_array_equal(answer["count"], [1, 2, np.nan])
        assert abs(online.features({"user": "ann"}).times[0] - now()) < MINUTE
        assert [key.keys for key in online._replica._state.engine.stores] == [(("user", "str"),)]
    assert list(worker.progress().served.ingested) == [shop.topic]
    with pytest.raises(f3.F3Error, match="closed"):
        online.features({})
    with pytest.raises(f3.F3Error, match="no model 'profil' is published"):
        f3.Online("profil", settings=deployment.settings)


def test_online_has_not_caught_up_while_the_merge_holds_events(deployment):
    shop = Shop(deployment, partitions=2).publish()
    worker = deployment.start()
    f3.Online("m", settings=deployment.settings).close()  # The next one starts quickly.
    deployment.send([shop.event(START + at, user="ann") for at in range(5)])  # A replay waits for the other partition.
    deployment.until(lambda: worker.progress().seen)
    with f3.Online("m", settings=deployment.settings) as online:
        assert online.features({"user": "ann", "ts": START + MINUTE})["count"].tolist() == [6]


def test_a_sources_wait_is_no_lag_and_holds_up_no_start(deployment):
    shop = Shop(deployment, wait="10m").publish()
    deployment.send([shop.event(now(), user="ann")])
    deployment.start()
    with f3.Online("m", settings=deployment.settings, timeout=30) as online:
        assert online._replica._progress.held_since and online.features({"user": "ann"})["count"].tolist() == [1]
        deployment.until(lambda: len(online._replica.lag._read) > 1 and online.lag_seconds == 0)


def test_the_lag_covers_events_that_came_while_no_look_was_taken(deployment, monkeypatch):
    monkeypatch.setattr(lag, "MAX_LOOKS", 1)
    monkeypatch.setattr(lag, "LOOK_SECONDS", 0.01)
    shop = Shop(deployment).publish()
    worker = deployment.start()
    deployment.until_serving("m@1")
    monitor = lag.LagMonitor(deployment.settings, worker.progress)
    monitor.start()
    deployment.callback(monitor.stop)
    deployment.until(lambda: monitor._looks and worker.progress().offset >= monitor._looks[0].journal_end)
    before = worker.progress()
    shop.send(1)
    sent_at = time.monotonic()
    deployment.vectors(1, linger=0.5)
    monitor.note(before)
    deployment.until(lambda: monitor._looks)
    assert time.monotonic() - sent_at - 0.1 < monitor.seconds


@pytest.mark.slow
def test_steady_requests_are_all_answered_rightly_through_releases_a_killed_worker_and_an_outage(java, tmp_path):
    with (
        Broker(tmp_path / "kafka") as broker,
        Served(settings := fresh_settings(broker.address), tmp_path) as deployment,
        Commands(tmp_path, settings) as cli,
        ThreadPoolExecutor() as threads,
    ):
        shop, ask = Shop(deployment), f3.Request("ask", fields={"user": str})
        o, began = shop.source, now()

        def publish(width, **options):
            window = o.by("user").window(width)
            features = [f3.Feature("count", window.count()), f3.Feature("spend", window.sum(o.price))]
            deployment.publish(*features, f3.Model("profile", features, on=ask), **options)

        deployment.send([shop.event(began - 30 * HOUR, user="ann", price=2.0) for _ in range(1000)])
        publish("1h")
        worker, stopping = deployment.spawn(cli), Event()
        server = deployment.serve("profile")
        online = deployment.enter_context(f3.Online("profile", settings=settings))
        client = deployment.enter_context(f3.Client(server.url, timeout=30))
        latest = {}

        def keep_asking(way, features):
            while not stopping.wait(0.002):
                answer = features({"user": "ann"})
                [(count, spend)], version = answer.values.tolist(), answer.layout.model_version
                recent = count - 1000 * (version == 2)  # Only the second version reaches the old events.
                assert spend == 2 * count and latest.get(way, (0, 0))[1] <= recent <= len(shop.events) - 1000
                latest[way] = version, recent, answer.lag_seconds

        def until_both(condition):
            def met():
                assert not [one.result() for one in asking if one.done()]
                return len(latest) == 2 and all(condition(*one) for one in latest.values())

            deployment.until(met, lambda: str(latest))

        def send_and_see(version):
            deployment.send([shop.event(now(), user="ann", price=2.0) for _ in range(50)])
            until_both(lambda own, recent, _: (own, recent) == (version, len(shop.events) - 1000))

        ways = {"online": online.features, "http": lambda request: client.features("profile", request)}
        asking = [threads.submit(keep_asking, *way) for way in ways.items()]
        try:
            send_and_see(1)
            publish("2d", accept_shift="a longer window")
            send_and_see(2)
            cli.run("rollback", "profile")
            send_and_see(3)

            worker.kill()
            deployment.send([shop.event(now(), user="ann", price=2.0)])
            until_both(lambda _, __, behind: behind > 1)
            assert "behind the sources" in server.replica.why_not_ready(1)
            deployment.spawn(cli)
            send_and_see(3)
            until_both(lambda _, __, behind: behind < 1)

            broker.kill()
            killed_at = time.monotonic()
            until_both(lambda _, __, behind: 1 < behind < time.monotonic() - killed_at + 1)
            broker.start()
            send_and_see(3)
            until_both(lambda _, __, behind: behind < 1)
        finally:
            stopping.set()
        for one in asking:
            one.result()
