"""A small source and model, for tests that are about something else than the features."""

import random
import time
from contextlib import contextmanager
from threading import Event as Flag
from threading import Thread

import numpy as np

import f3
from tests.support.reference import Event
from tests.support.serving import assert_right

SECOND, MINUTE, HOUR, DAY = 10**6, 60 * 10**6, 3600 * 10**6, 86_400 * 10**6
START = 1_767_225_600 * SECOND
FIELDS = {"user": str, "ad": str, "price": float}


def now():
    return time.time_ns() // 1000


class Shop:
    def __init__(self, deployment, partitions=1, name="orders", **settings):
        self.deployment, self.topic = deployment, deployment.create(name, partitions)
        self._settings = {"time": "ts", "time_unit": "us", "id": "id"} | settings
        self.source = o = self.declare()
        self.features = [
            f3.Feature("count", o.by("user").window("1h").count()),
            f3.Feature("spend", o.by("ad").window("2h").sum(o.price)),
        ]
        self.model = f3.Model("m", self.features, on=o, key="user")
        self.skipped = 0  # Ids of events that were taken off the list.
        self.events, self.clock, self._draw = [], START, random.Random(1)

    def declare(self, **more_fields):
        return f3.Source(self.topic, fields=FIELDS | more_fields, **self._settings)

    def publish(self):
        self.deployment.publish(*self.features, self.model)
        return self

    def publish_all_of(self, *features):
        """With a model "m" that reads every live feature."""
        self.deployment.publish(*self.features, *features, f3.Model("m", on=self.source, key="user"))
        self.features += features
        return self

    def add(self, name, value):
        self.features.append(f3.Feature(name, value))
        self.deployment.publish(self.features[-1])

    def event(self, time, **fields):
        """Notes one more event, without sending it."""
        draw = self._draw
        usual = {"user": f"u{draw.randrange(30)}", "ad": f"a{draw.randrange(5)}", "price": draw.randrange(100) / 4}
        fields = usual | {"size": draw.randrange(9)} | fields
        self.events.append(Event(self.topic, time, fields, f"e{len(self.events) + self.skipped}"))
        return self.events[-1]

    def more(self, count, gap=20 * SECOND):
        self.clock += count * gap
        return [self.event(self.clock - gap * before) for before in reversed(range(count))]

    def send(self, count, gap=20 * SECOND, partition=None):
        self.deployment.send(self.more(count, gap), partition)

    @contextmanager
    def traffic(self):
        stopping = Flag()

        def flow():
            while not stopping.wait(0.02):
                self.send(10)

        thread = Thread(target=flow)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def until_served(self):
        """Until the events that there are now have vectors, while more may come."""
        last, collector = [event.id for event in self.events[-30:]], self.deployment.collector()
        self.deployment.until(lambda: collector.read() is not None and all(id in collector.found for id in last))

    def check_after_loss(self, first_left):
        """As `check`, but windows that reach back to this event's time are null. Goes on until all are whole."""
        self.send(10, gap=20 * MINUTE)
        found = self.deployment.vectors(len(self.events))
        assert found.keys() == {event.id for event in self.events}
        for event in self.events[self.events.index(first_left) :]:
            ages = [event.time - first_left.time < width for width in (HOUR, 2 * HOUR)]
            assert np.isnan(found[event.id].rows[0]).tolist() == ages
        assert_right({event.id: found[event.id] for event in self.events[-4:]}, self.features, self.events)

    def check(self, samples=40):
        """Every event has exactly one vector, and a sample of them equals the reference."""
        found = self.deployment.vectors(len(self.events))
        assert found.keys() == {event.id for event in self.events}
        assert_right(found, self.features, self.events, max(len(self.events) // samples, 1))
        return found
