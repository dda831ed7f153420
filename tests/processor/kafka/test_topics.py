import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Producer, TopicPartition

from f3 import F3Error
from f3.processor.kafka import clients
from f3.processor.kafka.clients import MAX_MESSAGE_BYTES, MAX_VECTOR_BYTES
from f3.processor.kafka.reading import Follower, MissingOffset, read_all
from f3.processor.kafka.topics import MissingTopic, Topics, create_topic
from f3.processor.kafka.writing import write
from f3.processor.settings import Settings
from tests.support.waiting import wait_until

ROOMY = {"max.message.bytes": str(32 << 20)}


def values(records):
    return [record.value() for record in records]


def test_processes_that_start_together_agree_on_the_topics(settings):
    topics = Topics(settings)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: topics.ensure(), range(3))
    assert others == [first, first]
    assert (first.pop(topics.shards), set(first.values())) == (12, {1})


def test_the_topics_take_records_of_the_stated_sizes(settings):
    topics, producer = Topics(settings), clients.producer(settings)
    for topic, size in [(topics.journal, MAX_MESSAGE_BYTES), (topics.vectors("m"), MAX_VECTOR_BYTES)]:
        topics.ensure(topic)
        write(producer, settings, topic, [(None, b"x" * size), (None, b"x" * 5000)])
        assert [len(value) for value in values(read_all(settings, topic))] == [size, 5000]
        with pytest.raises(F3Error, match=f"write to topic '{topic}'.*too large"):
            write(producer, settings, topic, [(None, b"x" * (size + 10_000))])


@pytest.mark.parametrize(
    ("role", "partitions", "config", "complaint"),
    [
        ("artifacts", 1, ROOMY | {"cleanup.policy": "compact"}, None),
        ("artifacts", 1, ROOMY | {"retention.ms": "-1"}, None),
        ("vectors.m", 3, {}, None),
        ("artifacts", 1, ROOMY, "set cleanup.policy=compact"),
        ("layouts", 1, ROOMY | {"cleanup.policy": "compact,delete"}, "set cleanup.policy=compact"),
        ("artifacts", 2, ROOMY | {"cleanup.policy": "compact"}, "2 partitions"),
        ("artifacts", 1, {"cleanup.policy": "compact"}, None),
        ("artifacts", 1, {"cleanup.policy": "compact", "max.message.bytes": "500000"}, "set max.message.bytes"),
        ("journal", 1, ROOMY, "set retention.ms=-1"),
        ("journal", 1, ROOMY | {"retention.ms": "-1", "retention.bytes": "9"}, "set retention.bytes=-1"),
        ("vectors.m", 1, {"cleanup.policy": "compact"}, "set cleanup.policy=delete"),
        ("vectors.m", 1, {"unclean.leader.election.enable": "true"}, "failover"),
        ("vectors.m", 1, {"message.timestamp.type": "LogAppendTime"}, "CreateTime"),
    ],
)
def test_a_topic_made_in_advance_is_used_unless_it_would_lose_data(settings, role, partitions, config, complaint):
    name = f"{settings.namespace}.{role}"
    create_topic(settings, name, partitions, config)
    if complaint is None:
        assert Topics(settings).ensure(name) == {name: partitions}
    else:
        with pytest.raises(F3Error, match=f"{name}.*{complaint}"):
            Topics(settings).ensure(name)


def test_the_embedded_cluster_makes_its_own_topics():
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = host.list_topics(timeout=10).brokers.values()
    settings = Settings(bootstrap_servers=f"{broker.host}:{broker.port}", embedded=True)
    topics = Topics(settings)
    assert topics.ensure()[topics.shards] == 4
    write(clients.producer(settings), settings, topics.base, [("k", b"v")])
    assert values(read_all(settings, topics.base)) == [b"v"]


def test_a_missing_topic_is_named_and_reads_as_empty(settings):
    with pytest.raises(MissingTopic, match=Topics(settings).base):
        Follower(settings, Topics(settings).base)
    assert read_all(settings, Topics(settings).base) == []


def test_catching_up_waits_for_records_behind_an_open_transaction_and_ends_at_a_marker(settings, new_topic):
    topic = new_topic()
    slow = clients.producer(settings, {"transactional.id": topic})
    slow.init_transactions()
    slow.begin_transaction()
    write(slow, settings, topic, [(None, b"aborted")])
    write(clients.producer(settings), settings, topic, [(None, b"acknowledged")])
    abort = threading.Timer(0.5, slow.abort_transaction)
    abort.start()
    assert values(read_all(settings, topic)) == [b"acknowledged"]
    abort.join()
    with Follower(settings, topic) as follower:
        wait_until(lambda: follower.end_offset() == 3)
        assert values(follower.catch_up()) == [b"acknowledged"] and follower.position == 3


def test_catching_up_passes_the_gaps_that_compaction_leaves(settings, new_topic):
    config = {"cleanup.policy": "compact", "segment.ms": "50", "min.cleanable.dirty.ratio": "0.01"}
    topic, producer = new_topic(config=config), clients.producer(settings)
    write(producer, settings, topic, [("key", b"%d" % number) for number in range(50)])

    def compacted():
        write(producer, settings, topic, [("roll", b"")])
        return [record.value() for record in read_all(settings, topic) if record.key() == b"key"] == [b"49"]

    assert wait_until(compacted, interval=0.2)


def test_an_emptied_topic_is_caught_up_with_and_a_deleted_offset_is_named(settings, new_topic):
    topic, admin = new_topic(), clients.admin(settings)
    write(clients.producer(settings), settings, topic, [(None, b"x")] * 5)
    [deletion] = admin.delete_records([TopicPartition(topic, 0, 5)]).values()
    deletion.result()
    with Follower(settings, topic) as follower:
        assert (list(follower.catch_up()), follower.start_offset(), follower.position) == ([], 5, 5)
    with Follower(settings, topic, 2) as follower, pytest.raises(MissingOffset, match=f"offset 2 of.*{topic}"):
        list(follower.catch_up())
