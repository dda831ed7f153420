import pytest
from confluent_kafka.admin import NewTopic

import f3
from f3.processor.kafka import clients
from f3.processor.kafka.reading import Follower, read_all
from f3.processor.kafka.topics import Topics, create_topic, replication_complaint
from f3.processor.kafka.writing import write
from tests.support.brokers import cluster, fresh_settings
from tests.support.processes import Commands
from tests.support.serving import Deployment
from tests.support.vectors import layout_of, numbered, read_events, send
from tests.support.waiting import wait_until


def assert_a_fragile_journal_is_reported(settings, folder):
    create_topic(settings, Topics(settings).journal, 1, {"retention.ms": "-1"})
    with Deployment(settings, folder) as deployment, Commands(folder, settings) as cli:
        deployment.start()
        deployment.until(
            lambda: b"replication 1" in b"".join(r.value() for r in read_all(settings, Topics(settings).status))
        )
        assert "has replication 1 and min.insync.replicas=1" in cli.run("status").stderr


def test_topics_are_replicated_whatever_the_default_and_readers_outlast_the_nodes(java, tmp_path):
    layout = layout_of("a")
    with cluster(tmp_path, properties={"default.replication.factor": 1, "min.insync.replicas": 1}) as nodes:
        settings = fresh_settings(",".join(node.address for node in nodes))
        topic = Topics(settings).journal
        Topics(settings).ensure(topic)
        admin = clients.admin(settings)  # It may ask a node that has yet to hear of the topic.
        [partition] = wait_until(lambda: admin.list_topics(topic).topics[topic].partitions).values()
        assert sorted(partition.replicas) == [1, 2, 3]
        assert replication_complaint(admin, settings, topic, 30) is None
        assert_a_fragile_journal_is_reported(fresh_settings(settings.bootstrap_servers), tmp_path)
        # One partition, since librdkafka can crash on a fetch from several while some of their leaders change.
        vectors = NewTopic(Topics(settings).vectors("ranker"), 1, replica_assignment=[partition.replicas])
        admin.create_topics([vectors])[vectors.topic].result()  # With the same leader as the journal.
        producer = clients.producer(settings)
        write(producer, settings, topic, [(None, b"before")])
        send(settings, layout, numbered(layout, range(10)))

        with f3.Reader("ranker", settings=settings) as reader:
            read_events(reader, 10)
            leader = nodes[partition.leader - 1]
            leader.kill()
            write(producer, settings, topic, [(None, b"after")])
            assert [record.value() for record in read_all(settings, topic)] == [b"before", b"after"]
            leader.start()
            send(settings, layout, numbered(layout, range(10, 20)))
            assert sorted(time for batch in read_events(reader, 10) for time in batch.times) == [*range(10, 20)]

            hasty = settings.model_copy(update={"connect_timeout_seconds": 0.5})
            with Follower(settings, topic) as follower:
                follower._settings = hasty  # Only now, since a busy machine can take longer to connect.
                for node in nodes:
                    node.kill()
                assert not reader.read(timeout=0.5)
                with pytest.raises(clients.Unreachable, match=leader.address):
                    list(follower.catch_up(end=3))
                with pytest.raises(clients.Unreachable, match=leader.address):
                    write(producer, hasty, topic, [(None, b"lost")])
