"""What the threads that carry events do not wait for."""

import threading
import time

from confluent_kafka.cimpl import NewPartitions

from f3.processor.kafka import clients
from f3.processor.kafka.topic_ids import TopicLookup, id_of
from f3.processor.worker.commit.shards import Shards
from f3.processor.worker.ingest import source_ids
from f3.processor.worker.ingest.ingester import Ingester
from f3.processor.worker.ingest.source_ids import SourceIds
from f3.processor.worker.rollout.vector_topics import VectorTopics
from tests.support.waiting import Freezer, wait_until


class SourceIdsAtSetTimes:
    """A SourceIds that has just confirmed one topic's id, on a monotonic clock that stands still."""

    def __init__(self, deployment, monkeypatch):
        self.topic, self.now = deployment.create("orders"), time.monotonic()
        self.id = id_of(deployment.settings, self.topic)
        monkeypatch.setattr(source_ids, "time", self)
        monkeypatch.setattr(source_ids, "TRUSTED_SECONDS", 1000)
        self.ids = SourceIds(deployment.settings, clients.admin(deployment.settings))
        self.ids.follow([self.topic])
        assert self.confirms_after(0)

    def monotonic(self):
        return self.now

    def confirms_after(self, seconds):
        self.now += seconds
        return self.ids.confirms(self.topic, self.id)


def test_source_ids_are_looked_up_again_without_waiting_for_the_reply(deployment, monkeypatch):
    source, result, were_done = SourceIdsAtSetTimes(deployment, monkeypatch), TopicLookup.result, []
    monkeypatch.setattr(TopicLookup, "result", lambda lookup: were_done.append(lookup.is_done) or result(lookup))
    deployment.recreate(source.topic, 1)
    assert source.confirms_after(600)
    wait_until(lambda: not source.confirms_after(0))
    assert were_done == [True]


def test_a_reply_that_lay_unread_for_long_confirms_no_replaced_topic(deployment, monkeypatch):
    source = SourceIdsAtSetTimes(deployment, monkeypatch)
    assert source.confirms_after(600)
    wait_until(lambda: source.ids._lookup.is_done)
    deployment.recreate(source.topic, 1)
    assert not source.confirms_after(2000)


def test_a_worker_stays_in_its_group_and_sends_no_vector_while_a_plan_is_prepared(deployment, shop, monkeypatch):
    shop = shop().publish()
    first = deployment.start()
    deployment.until_serving("m@1")
    deployment.stop(first)
    freezer, poll, polls = Freezer(monkeypatch, (VectorTopics, "_prepare")), Shards.poll, []
    deployment.callback(freezer.thaw.set)
    shop.send(20)
    worker = deployment.start()
    deployment.until(freezer.is_frozen.is_set)
    deployment.until(lambda: worker.progress().owned.all() and worker.progress().next_offset(shop.topic, 0))
    monkeypatch.setattr(Shards, "poll", lambda shards: polls.append(poll(shards)))
    deployment.until(lambda: len(polls) > 3)
    deployment.vectors(0)
    freezer.thaw.set()
    shop.check()


def test_partitions_that_are_added_to_a_vector_topic_are_noted_by_one_thread(deployment, shop, monkeypatch):
    note, writers = VectorTopics._note_partitions, set()
    monkeypatch.setattr(
        VectorTopics, "_note_partitions", lambda *given: writers.add(threading.current_thread()) or note(*given)
    )
    shop, topic = shop().publish(), deployment.topics.vectors("m")
    worker = deployment.start()
    deployment.until_serving("m@1")
    deployment.admin.create_partitions([NewPartitions(topic, 9)])[topic].result()
    deployment.until(lambda: worker.worker._vector_topics.partitions[topic] == 9)
    assert len(writers) == 1


def test_a_journal_record_with_no_parts_stops_nothing(deployment, shop, monkeypatch):
    shop = shop().publish()
    worker = deployment.start()
    shop.send(10)
    shop.check()
    freezer = Freezer(monkeypatch, (Ingester, "_consume"))
    deployment.callback(freezer.thaw.set)
    deployment.until(freezer.is_frozen.is_set)
    with monkeypatch.context() as patch:
        patch.setattr(Ingester, "_is_at_end", lambda *_: False)
        worker.worker._ingester._write_topic(worker.progress(), shop.topic, marks_only=False)
    freezer.thaw.set()
    shop.send(10)
    shop.check()
