"""Kafka drops the marker of a transaction that ends while one of its partitions has no leader (KAFKA-20734)."""

import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import NewTopic

import f3
from f3.processor.clock import SYSTEM_CLOCK
from f3.processor.kafka import clients
from f3.processor.worker.commit import transaction_manager
from f3.processor.worker.commit.shards import Shards
from f3.processor.worker.commit.transaction_manager import TransactionManager
from tests.processor.worker.shop import Shop
from tests.support.brokers import Broker, fresh_settings
from tests.support.processes import free_port
from tests.support.waiting import PATIENCE_SECONDS, Freezer

AFFECTED_VERSION = "4.3.1"


@pytest.fixture(scope="module")
def version(request):
    return getattr(request, "param", AFFECTED_VERSION)


@pytest.fixture(scope="module")
def first_node(java, tmp_path_factory, version):
    with Broker(tmp_path_factory.mktemp("kafka"), version=version) as broker:
        yield broker


@pytest.fixture
def settings(first_node):
    return fresh_settings(first_node.address, vector_partitions=1)


@pytest.fixture
def shop(deployment):
    deployment.topics.ensure()
    return Shop(deployment).publish()


@pytest.fixture
def vectors_node(first_node, deployment, shop, version):
    """A second node, which has the only copy of the vectors, and nothing else."""
    port = free_port()
    properties = {
        "process.roles": "broker",
        "node.id": port,
        "controller.quorum.voters": f"1@127.0.0.1:{first_node.port + 1}",
        "listeners": f"PLAINTEXT://127.0.0.1:{port}",
    }
    deployment.admin.describe_consumer_groups(["any"])["any"].exception()  # So that the groups' topic exists.
    with Broker(deployment.folder / "kafka", properties, port=port, version=version) as node:
        topic = NewTopic(deployment.topics.vectors("m"), 1, replica_assignment=[[port]])
        deployment.admin.create_topics([topic])[topic.topic].result()
        yield node
        for worker in list(deployment.workers):
            deployment.stop(worker)
        node.stop()  # So that no later topic is given to it.


def start(deployment):
    """A worker whose transactions never time out."""
    return deployment.start("state", kafka=fresh_settings("", kafka={"transaction.timeout.ms": "600000"}).kafka)


def open_another(deployment):
    """Someone else's transaction, with a record in the first partition of the vectors."""
    producer = clients.producer(
        deployment.settings, {"transactional.id": deployment.prefix, "transaction.timeout.ms": 600_000}
    )
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(deployment.topics.vectors("m"), b"another's", partition=0)
    assert not producer.flush(PATIENCE_SECONDS)
    return producer


def refuse_next_commit(monkeypatch):
    send_offsets = TransactionManager._send_offsets

    def refuse(*_):
        monkeypatch.setattr(TransactionManager, "_send_offsets", send_offsets)
        raise KafkaException(KafkaError(KafkaError.ILLEGAL_GENERATION))

    monkeypatch.setattr(TransactionManager, "_send_offsets", refuse)


def leave_open(deployment, shop, node, monkeypatch, at=(Shards, "membership")):
    """Holds a worker with vectors in its open transaction, whose partition then has no leader."""
    worker = start(deployment)
    shop.send(50)
    shop.check(samples=2)
    freezer = Freezer(monkeypatch, at)
    deployment.callback(freezer.thaw.set)
    shop.send(50)
    deployment.until(freezer.is_frozen.is_set)
    assert not worker.worker._transactions._producer.flush(PATIENCE_SECONDS)
    node.stop()
    return worker, freezer.thaw


@pytest.mark.parametrize("ending", ["a refusal", "a fence", "a refusal and a restart"])
def test_vectors_that_were_aborted_while_their_partition_was_away_are_not_committed_later(
    deployment, shop, vectors_node, monkeypatch, caplog, ending
):
    worker, thaw = leave_open(deployment, shop, vectors_node, monkeypatch)
    if ending == "a fence":  # As at a timeout, Kafka aborts the transaction and its producer is of no more use.
        TransactionManager(deployment.settings, worker.folder, SYSTEM_CLOCK, lambda: False)._start_producer()
    else:
        refuse_next_commit(monkeypatch)
    thaw.set()
    deployment.until(lambda: f"no leader answers for topic {deployment.topics.vectors('m')!r}" in caplog.text)
    if "restart" in ending:
        deployment.stop(worker)
        start(deployment)
    vectors_node.start()
    shop.send(50)
    shop.check()


def test_a_worker_that_is_stopped_while_its_commit_waits_for_a_leader_leaves_nothing_hanging(
    deployment, shop, vectors_node, monkeypatch
):
    monkeypatch.setattr("f3.processor.worker.worker.DRAIN_SECONDS", 0.1)
    worker, thaw = leave_open(deployment, shop, vectors_node, monkeypatch)
    worker.worker._transactions._producer.produce(deployment.topics.vectors("m"), b"too late to be sent", partition=0)
    worker.worker.stop()
    thaw.set()
    deployment.stop(worker)
    successor = start(deployment)
    deployment.until(lambda: successor.worker._transactions._producer is not None)
    vectors_node.start()
    shop.check()


def test_vectors_that_a_crash_left_open_while_their_partition_was_away_are_not_committed_later(
    deployment, shop, vectors_node, monkeypatch
):
    """Nothing says how that transaction ended, so it is left to hang."""
    worker, thaw = leave_open(deployment, shop, vectors_node, monkeypatch)
    monkeypatch.setattr(TransactionManager, "commit", lambda *_: False)
    monkeypatch.setattr(TransactionManager, "abort", lambda _: None)
    monkeypatch.setattr(TransactionManager, "close", lambda _: None)
    worker.worker.stop()
    monkeypatch.setattr(worker.worker, "_drain", lambda: None)
    thaw.set()
    deployment.stop(worker)
    monkeypatch.undo()
    successor = start(deployment)
    deployment.until(lambda: successor.progress().owned.all())
    vectors_node.start()
    deployment.until(lambda: getattr(successor.progress().settled, "end", 0) == 100)
    deployment.vectors(50, linger=2)


def test_vectors_that_were_committed_while_their_partition_was_away_outlast_the_next_abort_and_a_restart(
    deployment, shop, vectors_node, monkeypatch, caplog
):
    worker, thaw = leave_open(deployment, shop, vectors_node, monkeypatch, (TransactionManager, "_end_with_commit"))
    refuse_next_commit(monkeypatch)
    thaw.set()
    shop.send(50)
    deployment.until(lambda: "no leader answers" in caplog.text)
    deployment.stop(worker)
    vectors_node.start()
    open_another(deployment).abort_transaction()  # A newer record, which is not of the worker's aborted transaction.
    start(deployment)
    shop.check()
    assert "aborting again" not in caplog.text


def test_an_abort_behind_a_transaction_that_hangs_holds_up_a_worker_only_for_a_while(
    deployment, shop, monkeypatch, caplog
):
    monkeypatch.setattr(transaction_manager, "HANGING_SECONDS", 0.5)
    worker = start(deployment)
    shop.send(50)
    shop.check(samples=2)
    hanging, first_id, membership = open_another(deployment), worker.folder.identity.producer_id, Shards.membership
    monkeypatch.setattr(
        Shards, "membership", lambda shards: worker.worker._transactions._producer.flush() or membership(shards)
    )
    refuse_next_commit(monkeypatch)
    shop.send(200)
    deployment.until(lambda: getattr(worker.progress().settled, "end", 0) == 250)
    assert "look for a hanging transaction" in caplog.text and "aborting again" not in caplog.text
    assert worker.folder.identity.producer_id != first_id
    hanging.abort_transaction()
    shop.check()


def test_a_topic_that_refuses_even_the_markers_of_transactions_parks_only_its_model(deployment, shop):
    """Kafka never ends that transaction, which is why this does not use the shared broker."""
    deployment.publish(*shop.features, f3.Model("other", shop.features, on=shop.source))
    worker = start(deployment)
    shop.send(50)
    shop.check(samples=2)
    first_id = worker.folder.identity.producer_id
    deployment.configure(deployment.topics.vectors("m"), "max.message.bytes", "70")
    shop.send(50)
    deployment.vectors(100, "other")
    assert "max.message.bytes" in worker.worker._parking.reasons()["m"]
    assert worker.folder.identity.producer_id != first_id
    deployment.configure(deployment.topics.vectors("m"), "max.message.bytes", "20000000")
    shop.check()


@pytest.mark.parametrize("version", [pytest.param("", id="the shipped Kafka")], indirect=True)
def test_a_model_whose_partition_is_away_is_parked_while_another_is_served(deployment, shop, vectors_node, monkeypatch):
    monkeypatch.setattr(transaction_manager, "LEADERLESS_SECONDS", 0.1)
    topic = NewTopic(deployment.topics.vectors("other"), 1, replica_assignment=[[1]])  # Not on the node that stops.
    deployment.admin.create_topics([topic])[topic.topic].result()
    deployment.publish(*shop.features, f3.Model("other", shop.features, on=shop.source))
    worker, thaw = leave_open(deployment, shop, vectors_node, monkeypatch)
    thaw.set()  # The commit's marker then waits for the partition, and so does the worker's transactional id.
    deployment.vectors(100, "other")
    shop.send(50)
    deployment.vectors(150, "other")
    assert "no leader" in worker.worker._parking.reasons()["m"]
    vectors_node.start()
    shop.check()
