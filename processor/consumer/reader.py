"""f3.Reader: a model's vectors from Kafka, as NumPy matrices."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.errors import F3Error
from f3.processor.catalogue.layouts import Layouts
from f3.processor.codecs.vectors.batch import VectorBatch, column_numbers
from f3.processor.consumer.backlog import Backlog
from f3.processor.kafka import clients
from f3.processor.kafka.reading import take
from f3.processor.kafka.retrying import ADMIN_TIMEOUT_SECONDS
from f3.processor.kafka.topics import Topics, partition_count
from f3.processor.settings import Settings, load_settings

log = logging.getLogger("f3.reader")

MAX_LIMIT = 1_000_000  # confluent-kafka's own.
NEW_PARTITIONS_SECONDS = 30
MOVED_ON = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError._ASSIGNMENT_LOST,
)


class Reader:
    """Reads the committed vectors of one model, in order within each key. For one thread.

    Readers with the same `group` share the partitions, and resume from the last `commit()`. With no
    group, a reader gets all vectors and remembers nothing. `start` applies where nothing has been committed.
    `columns` selects and orders features by name, whatever the layout. A model that does not exist yet is
    waited for. What is not given of the connection comes from `settings`, or else from `F3_*` variables.
    """

    def __init__(
        self,
        model: str,
        *,
        bootstrap_servers: str | None = None,
        group: str | None = None,
        start: Literal["earliest", "latest"] = "earliest",
        columns: Sequence[str] | None = None,
        namespace: str | None = None,
        kafka_config: str | Path | None = None,
        kafka: Mapping[str, object] | None = None,
        settings: Settings | None = None,
    ) -> None:
        if not isinstance(model, str):
            raise F3Error(f"give Reader the model's name, not a {type(model).__name__}")
        if start not in ("earliest", "latest"):
            raise F3Error(f"start is 'earliest' or 'latest', not {start!r}")
        given = {
            "bootstrap_servers": bootstrap_servers,
            "namespace": namespace,
            "kafka_config": kafka_config,
            "kafka": {name: str(value) for name, value in (kafka or {}).items()},
        }
        base = settings.model_dump(exclude_unset=True) if settings else {}
        self._settings = load_settings(**base | {name: value for name, value in given.items() if value})
        self.topic = Topics(self._settings).vectors(model)
        self._model, self._group, self._columns = model, group, columns
        self._layout = Layout(model=model, model_version=0, names=tuple(columns or ()), features=())
        self._accept(self._layout)
        self._backlog = Backlog(Layouts(self._settings, model).get)
        self._starts: dict[int, int] = {}
        self._partitions = 0
        self._next_look = 0.0
        self._closed = False
        fixed = {"auto.offset.reset": "error"} | ({"group.id": group} if group else {})
        self._consumer = clients.consumer(self._settings, fixed)
        try:
            self._begin(start)
        except BaseException:
            self.close()
            raise

    def read(self, limit: int = 10_000, timeout: float = 1.0) -> VectorBatch:
        """The vectors of up to `limit` events, as soon as there are any; none after `timeout` seconds.

        Rides out an outage. After an F3Error, calling it again carries on.
        """
        if not 1 <= limit <= MAX_LIMIT:
            raise F3Error(f"read takes a limit of 1 to {MAX_LIMIT} events, not {limit}")
        self._check_open()
        deadline = time.monotonic() + timeout
        fetched = False
        while (batch := self._backlog.next_batch(limit, self._accept)) is None:
            left = max(deadline - time.monotonic(), 0)
            if fetched and not left:
                batch = VectorBatch.empty(self._layout)
                break
            self._fetch(limit, min(left, 0.1))
            fetched = True
        self._layout = batch.layout
        return batch if self._columns is None else batch.select(self._columns)

    def commit(self) -> bool:
        """Records that all batches read so far are done with, and waits for the broker.

        Returns False if the group has meanwhile taken the partitions away: those vectors will be read again.
        """
        self._check_open()
        if not self._group:
            raise F3Error("a reader needs a group to commit to; create it with group='a-name'")
        offsets = self._positions()
        for record in self._backlog.waiting():
            partition, offset = record.partition() or 0, record.offset() or 0
            offsets[partition] = min(offset, offsets.get(partition, -1))
        done = [TopicPartition(self.topic, *place) for place in offsets.items() if place[1] >= 0]
        try:
            for result in self._consumer.commit(offsets=done, asynchronous=False) if done else ():
                if result.error:
                    raise KafkaException(result.error)
        except KafkaException as error:
            if error.args[0].code() in MOVED_ON:
                return False
            raise clients.failure(self._settings, f"commit for group {self._group!r}", error) from None
        return True

    def close(self) -> None:
        """Leaves the group. Commits nothing."""
        if not self._closed:
            self._closed = True
            self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise F3Error("this reader is closed; use it inside its `with` block")

    def _accept(self, layout: Layout) -> None:
        if self._columns is not None:
            column_numbers(self._model, layout.names, self._columns)

    def _begin(self, start: str) -> None:
        count = partition_count(self._consumer, self._settings, self.topic)
        if not count:
            way_out = "check its name and the workers with f3 status"
            log.warning("waiting for the model %r: there is no topic %r yet; %s", self._model, self.topic, way_out)
        if start == "latest":  # Fixed now, so that nothing written while the group forms is missed.
            for partition in range(count):
                place = TopicPartition(self.topic, partition)
                try:
                    self._starts[partition] = self._consumer.get_watermark_offsets(place, ADMIN_TIMEOUT_SECONDS)[1]
                except KafkaException as error:
                    raise clients.failure(self._settings, f"read topic {self.topic!r}", error) from None
        self._cover(count)

    def _cover(self, count: int) -> None:
        """Starts reading the partitions below `count` that are new."""
        if self._group and count and not self._partitions:
            self._consumer.subscribe([self.topic], self._assigned, self._revoked, self._revoked)
        elif not self._group and count > self._partitions:
            self._consumer.incremental_assign([self._start_of(new) for new in range(self._partitions, count)])
        self._partitions = max(self._partitions, count)
        self._next_look = time.monotonic() + (NEW_PARTITIONS_SECONDS if count else 0.05)

    def _start_of(self, partition: int) -> TopicPartition:
        return TopicPartition(self.topic, partition, self._starts.get(partition, OFFSET_BEGINNING))

    def _positions(self) -> dict[int, int]:
        """For each partition of this reader's, the next offset to fetch; negative for the oldest."""
        places = self._consumer.position(self._consumer.assignment())
        return {p.partition: (p if p.offset >= 0 else self._start_of(p.partition)).offset for p in places}

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        committed = consumer.committed(partitions) if partitions else []
        for place in committed:
            if place.offset >= 0:
                self._starts[place.partition] = place.offset
        consumer.assign([self._start_of(place.partition) for place in partitions])

    def _revoked(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._backlog.clear()

    def _fetch(self, limit: int, timeout: float) -> None:
        if time.monotonic() > self._next_look and not (self._group and self._partitions):
            count = self._partitions
            with suppress(KafkaException):  # An outage; the next look will do.
                count = len(self._consumer.list_topics(self.topic, timeout=0.5).topics[self.topic].partitions)
            self._cover(count)
        try:
            messages = take(self._consumer, limit, timeout)
        except KafkaException as error:
            raise clients.failure(self._settings, f"read topic {self.topic!r}", error) from None
        if not any(map(Message.error, messages)):
            self._backlog.add(messages)
            return
        self._backlog.add([message for message in messages if not message.error()])
        self._report([message for message in messages if message.error()])

    def _report(self, notices: list[Any]) -> None:
        """Raises for those of the client's errors that it will not get over by itself."""
        stopped = [notice.partition() for notice in notices if notice.error().code() == KafkaError._AUTO_OFFSET_RESET]
        if stopped:
            # Only a new assignment makes the client fetch those again.
            positions = self._positions()
            self._starts |= positions | dict.fromkeys(stopped, OFFSET_BEGINNING)
            self._consumer.assign([self._start_of(partition) for partition in positions])
            # One that was to start at its oldest has lost nothing: its leader had yet to hear of a new topic.
            if lost := sorted(partition for partition in stopped if positions.get(partition, -1) >= 0):
                raise F3Error(
                    f"vectors in partitions {lost} of {self.topic!r} were deleted before they were read; "
                    "read again to carry on from the oldest that are left"
                )
        for error in (notice.error() for notice in notices):
            if clients.is_group_denied(error) and not self._group:
                continue  # The client looks up a group even when it will never join one.
            if error.fatal() or clients.is_denied(error):
                raise clients.failure(self._settings, f"read topic {self.topic!r}", error)
            log.warning("reading topic %r: %s", self.topic, error.str())
