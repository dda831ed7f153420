from f3.processor.kafka import clients
from f3.processor.kafka.reading import read_all
from f3.processor.kafka.writing import write
from tests.support.relay import RefusingRelay


def test_a_first_batch_that_the_broker_refuses_is_not_overtaken_and_lost(settings, new_topic):
    topic, sent = new_topic(), [b"first", b"second", b"third"]
    with RefusingRelay(settings.bootstrap_servers, topic) as relay:
        relayed = settings.model_copy(update={"bootstrap_servers": relay.address})
        producer = clients.producer(relayed, defaults={"batch.num.messages": 1})
        write(producer, relayed, topic, [(None, value) for value in sent])
        assert relay.refused
    assert [record.value() for record in read_all(settings, topic)] == sent
