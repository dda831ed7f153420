import re
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from threading import Event
from types import SimpleNamespace

import pytest
from confluent_kafka import Producer

import f3
from f3.artifacts.catalogue.catalogue import record_of
from f3.processor.catalogue import follower as following
from f3.processor.kafka import clients
from f3.processor.kafka.reading import read_all
from f3.processor.kafka.topics import create_topic
from f3.processor.releases import releaser
from f3.processor.releases.checks import checks
from f3.processor.releases.commands import publishing
from f3.processor.releases.commands.rollbacks import rollback
from f3.processor.releases.commands.service import serve
from f3.processor.releases.queue.catalogue_writer import CatalogueWriter
from f3.processor.releases.queue.election import service_is_active
from f3.processor.releases.queue.priority import MAX_OVERTAKE_SECONDS, rank
from f3.processor.releases.review.live_catalogue import LiveCatalogue
from tests.processor.releases.deployment import FIELDS, Deployment, start_service
from tests.support.brokers import Broker, fresh_settings
from tests.support.processes import Commands, free_port
from tests.support.waiting import PATIENCE_SECONDS, wait_until


@pytest.fixture
def abandon(deployment, monkeypatch):
    """Publishes as far as a publisher gets that dies once its requests are queued."""

    def queue_only(*definitions):
        with monkeypatch.context() as patch:
            patch.setattr(publishing._Submission, "_await", lambda *_: None)
            deployment.publish(*definitions)

    return queue_only


@contextmanager
def no_takeover(monkeypatch):
    """Publishers wait to see a service. One that is missed for a moment would otherwise have its work done for it."""
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "service_is_active", lambda *asked: wait_until(lambda: service_is_active(*asked)))
        yield patch


@contextmanager
def service_in_a_thread(settings):
    stop = Event()
    with ThreadPoolExecutor(1) as thread:
        served = thread.submit(serve, settings, stop, Event())
        try:
            admin = clients.admin(settings)
            wait_until(lambda: served.done() or service_is_active(admin, settings))
            yield
        finally:
            stop.set()
            served.result()


def test_the_next_publisher_finishes_an_abandoned_queue_by_impact_and_risk(deployment, abandon, monkeypatch):
    deployment.release(deployment.spend(name="changed"))
    drafts = {"changed": (2, 1), "low": (1, 0), "plain": (1, 1), "high": (1, 9)}
    abandon(*(deployment.spend(factor, name, impact=impact) for name, (factor, impact) in drafts.items()))
    assert set(deployment.states().values()) == {"queued"}
    monkeypatch.setattr(checks, "TRIALS_AT_ONCE", 1)
    deployment.release(deployment.spend(name="own", impact=5))
    released = [key.removeprefix("feature/") for key in deployment.keys(deployment.topics.artifacts)[2:]]
    assert released == ["high@1", "own@1", "plain@1", "low@1", "changed@2"]


def test_a_request_ages_ahead_of_any_that_comes_long_enough_after_it(deployment):
    models = [deployment.model("spend", name=f"m{number}") for number in range(12)]
    deployment.release(deployment.spend(), deployment.spend(name="least"), deployment.model("least"), *models)
    serving = LiveCatalogue(deployment.catalogue())
    least, most = deployment.spend(2, "least", impact=0).compile(), deployment.spend(impact=10).compile()
    assert rank(most, 60_000, serving) < rank(least, 0, serving) < rank(most, 1000 * MAX_OVERTAKE_SECONDS, serving)


def test_an_unrelated_feature_goes_live_while_an_earlier_change_is_still_in_its_shadow_run(deployment, monkeypatch):
    deployment.send(1000)
    deployment.release(deployment.model(deployment.spend()))
    go_on, run_shadows = Event(), checks.run_shadows
    monkeypatch.setattr(
        checks, "run_shadows", lambda jobs, settings: go_on.wait(PATIENCE_SECONDS) and run_shadows(jobs, settings)
    )
    with service_in_a_thread(deployment.settings), no_takeover(monkeypatch), ThreadPoolExecutor(1) as thread:
        cents = thread.submit(deployment.publish, deployment.model(deployment.spend(100)))
        try:
            wait_until(lambda: deployment.states() == {"spend": "checking", "ranker": "queued"})
            deployment.release(deployment.spend(2, "unrelated"))
            assert deployment.states() == {"spend": "checking", "ranker": "queued", "unrelated": "live"}
        finally:
            go_on.set()
        assert cents.result()["spend"].figures[0].movement > 50
    assert deployment.live() == {"spend": 1, "unrelated": 1}


def test_a_change_is_compared_again_if_a_model_starts_to_read_it_during_its_trial(deployment, monkeypatch):
    deployment.send(1000)
    deployment.release(deployment.spend())
    model = deployment.model("spend@1").compile().revised(version=1)
    run_trials = checks.run_trials

    def meanwhile(trials, settings):
        with CatalogueWriter(settings) as writer:
            writer.hold()
            assert writer.commit([record_of(model)], [])
        return run_trials(trials, settings)

    monkeypatch.setattr(checks, "run_trials", meanwhile)
    assert "shadow run" in deployment.publish(deployment.spend(100))["spend"].reason


def test_a_writer_that_was_fenced_writes_nothing(deployment):
    deployment.release(deployment.spend())
    theirs, ours = (record_of(deployment.spend(factor).compile().revised(version=2)) for factor in (2, 3))
    with CatalogueWriter(deployment.settings) as zombie, CatalogueWriter(deployment.settings) as writer:
        zombie.hold()
        writer.hold()
        assert writer.commit([ours], [])
        assert not zombie.commit([theirs], [("verdict/spend", b"{}")])
        zombie.hold()
        assert zombie.serving.live["spend"].digest == deployment.spend(3).compile().digest
    assert deployment.keys(deployment.topics.artifacts).count("feature/spend@2") == 1


def test_a_fenced_writer_is_dropped_only_once_it_awaits_no_reply(deployment):
    deployment.topics.ensure()
    with CatalogueWriter(deployment.settings) as zombie, CatalogueWriter(deployment.settings) as writer:
        zombie.hold()
        producer = zombie._producer
        writer.hold()
        assert not zombie.commit([(b"one", b"{}")], [("verdict/other", b"{}")])
        assert len(producer) == 0


def test_what_a_writer_left_uncommitted_when_it_crashed_is_never_released(deployment, abandon):
    abandon(deployment.spend())
    crashed = clients.producer(deployment.settings, {"transactional.id": deployment.topics.group("releases")})
    crashed.init_transactions()
    crashed.begin_transaction()
    key, value = record_of(deployment.spend(2).compile().revised(version=1))
    crashed.produce(deployment.topics.artifacts, value, key)
    crashed.flush()
    deployment.release(deployment.spend(name="other"))
    assert deployment.live() == {"spend": 1, "other": 1}
    assert deployment.feature_set().live["spend"].digest == deployment.spend().compile().digest


def test_a_request_that_crashes_its_check_is_rejected_and_the_rest_go_on(deployment, monkeypatch):
    review = releaser.Reviewer.review
    monkeypatch.setattr(
        releaser.Reviewer,
        "review",
        lambda self, one, specs: 1 / (one.artifact.name != "bad") and review(self, one, specs),
    )
    verdicts = deployment.publish(deployment.spend(name="bad"), deployment.spend())
    assert "ZeroDivisionError" in verdicts["bad"].reason and verdicts["spend"].ok


def test_one_service_works_at_a_time_and_each_request_gets_one_version_through_crashes(deployment, cli, monkeypatch):
    port = free_port()
    first = start_service(cli, "--metrics-port", port)
    with no_takeover(monkeypatch) as patch:
        patch.setattr(
            "f3.processor.releases.queue.catalogue_writer.CatalogueWriter", None
        )  # A small publish leaves the catalogue to the service.
        deployment.release(deployment.spend())
        deployment.release(deployment.spend(2))
        rollback(deployment.settings, "spend")  # Fences the service.
        assert deployment.release(deployment.spend(3))["spend"].version == 4
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        shown = page.read().decode()
    assert re.search(r'^f3_releases_total\{verdict="released"\} [1-9]', shown, re.MULTILINE)
    assert 'f3_releases_total{verdict="rejected"} 0' in shown

    second = start_service(cli, ready="standing by")
    services = [first, second]

    def working():
        return [one for one in services if one.log.count('"working the') > one.log.count("no longer working")]

    admin, group = clients.admin(deployment.settings), deployment.topics.group("releasers")
    wait_until(lambda: admin.describe_consumer_groups([group])[group].result().members[1:])
    wait_until(lambda: admin.describe_consumer_groups([group])[group].result().state.name == "STABLE")
    wait_until(lambda: len(working()) == 1)
    features = [deployment.spend(number, f"f{number}") for number in range(6100)]
    killed, queueing = Event(), publishing._Submission._queueing

    def in_two_parts(*arguments):
        """However quick the first service is, it cannot finish before it is killed."""
        records = queueing(*arguments)
        yield from islice(records, 5000)
        killed.wait(PATIENCE_SECONDS)
        yield from records

    with no_takeover(monkeypatch) as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(publishing._Submission, "_queueing", in_two_parts)
        published = thread.submit(deployment.release, *features)
        try:
            active = wait_until(lambda: next((one for one in services if "a batch" in one.log), None))
            active.kill()
        finally:
            killed.set()
        assert len(published.result()) == len(features)
    keys = [key for key in deployment.keys(deployment.topics.artifacts) if key.startswith("feature/f")]
    assert sorted(keys) == sorted(f"feature/{feature.name}@1" for feature in features)
    [standby] = set(services) - {active}
    standby.wait_for_log("a batch")

    standby.signal(signal.SIGSTOP)  # With no service left that answers, the publisher takes over.
    deployment.release(deployment.spend(name="alone"))
    standby.signal(signal.SIGCONT)
    deployment.release(deployment.spend(name="after"))
    assert standby.stop() == 0
    assert deployment.keys(deployment.topics.artifacts)[-2:] == ["feature/alone@1", "feature/after@1"]


def test_a_service_rides_out_a_restart_of_the_broker(java, tmp_path, monkeypatch):
    with Broker(tmp_path / "kafka") as broker:
        settings = fresh_settings(broker.address)
        create_topic(settings, "events")
        deployment = Deployment(settings, "events", tmp_path)
        with Commands(tmp_path, settings) as cli, no_takeover(monkeypatch):
            service = start_service(cli)
            deployment.release(deployment.spend())
            service.wait_for_log("spend: released (version 1)")  # Kafka can lose the end of a transaction in a crash.
            broker.kill()
            broker.start()
            admin = clients.admin(settings)
            service.wait_until(lambda: service_is_active(admin, settings))
            deployment.release(deployment.spend(2))
            service.wait_for_log("spend: released (version 2)")


def test_publishing_works_on_the_embedded_cluster(tmp_path):
    cluster = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [node] = cluster.list_topics(timeout=10).brokers.values()
    deployment = Deployment(fresh_settings(f"{node.host}:{node.port}", embedded=True), "events", tmp_path)
    deployment.release(deployment.model(deployment.spend()))
    deployment.send(500)
    verdicts = deployment.publish(deployment.spend(100), deployment.spend(name="new"))
    assert verdicts["spend"].figures[0].rows == 500
    assert deployment.live() == {"spend": 1, "new": 1}


def test_a_follower_hears_of_a_feature_and_the_model_that_was_published_with_it_together(deployment, monkeypatch):
    monkeypatch.setattr(following, "LINGER_SECONDS", PATIENCE_SECONDS)
    deployment.release(deployment.spend(name="first"))
    with following.CatalogueFollower(deployment.settings) as follower, ThreadPoolExecutor(1) as thread:
        follower.catch_up()
        heard = thread.submit(wait_until, lambda: follower.poll(1))
        deployment.release(deployment.model(deployment.spend()))
        assert heard.result() == ["feature/spend@1", "model/ranker@1"]


def test_the_new_models_of_a_publish_are_announced_until_they_come(deployment):
    deployment.release(deployment.model(name="old"))
    wider = deployment.source(FIELDS | {"size": int})  # A release that registers a field has a commit to itself.
    models = [f3.Model("first", ["spend"], on=wider), deployment.model("spend", name="second")]
    others = [deployment.model("absent", name="waits"), deployment.model(name="old", key="user")]
    deployment.publish(deployment.spend(), *models, *others)
    with following.CatalogueFollower(deployment.settings) as follower:
        to_come = {}
        for record in read_all(deployment.settings, deployment.topics.artifacts):
            follower._apply([record])
            to_come[record.key().decode()] = follower.models_to_come
    assert to_come["feature/spend@1"] == {"first", "second"}
    assert to_come["model/first@1"] == {"second"}
    assert not to_come["model/second@1"]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_model_that_was_announced_and_never_came_is_forgotten(deployment, monkeypatch, is_old):
    deployment.publish(deployment.spend(), f3.Model("rejected", ["spend"], on=f3.Source("x", time="ts", fields={})))
    if is_old:
        monkeypatch.setattr(following, "now_ms", lambda: time.time() * 1000 + 11_000)
    with following.CatalogueFollower(deployment.settings) as follower:
        follower.catch_up()
        assert follower.models_to_come == (set() if is_old else {"rejected"})
        later = time.monotonic() + following.ANNOUNCEMENT_SECONDS
        monkeypatch.setattr(following, "time", SimpleNamespace(monotonic=lambda: later))
        assert not follower.models_to_come
