"""Seeded untidy traffic, the journal that workers would make of it, and a plain oracle for its vectors.

UNTIDY_SEEDS=1000 pytest tests/processor/journal/test_untidy.py
"""

import math
import random
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, takewhile

import f3
from tests.support.engines import feature_set_of
from tests.support.journals import SECOND, Journal
from tests.support.reference import Event

MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND
GRACE = 5 * MINUTE
USERS = ["ann", "bo", "cy"]
# Each sums x over a topic's events of the trigger's user: the topic, the window's length and its hop.
WINDOWS = {
    "short": ("orders", 10 * MINUTE, 0),
    "long": ("orders", 2 * DAY, 0),
    "hopping": ("orders", HOUR, 10 * MINUTE),
    "visited": ("visits", HOUR, 0),
}
RELEASES = [("short", "visited", "age"), ("long", "visited", "age"), (*WINDOWS, "age")]


@dataclass
class Message(Event):
    partition: int = 0
    offset: int = 0
    sent_at: int = 0
    read_at: float = math.inf  # Unless it is lost first.


def definitions(names, prefix="", with_visit_model=False):
    fields = {"user": str, "x": float}
    streams = {
        topic: f3.Source(prefix + topic, time="ts", time_unit="us", id="id", grace="5m", fields=fields)
        for topic in ("orders", "visits")
    }
    people = f3.Table(prefix + "people", key="user", time="ts", time_unit="us", fields={"x": float})

    def value(name):
        if name == "age":
            return people.at(streams["orders"].user).x
        topic, width, hop = WINDOWS[name]
        return (
            streams[topic].by("user").window(f"{width}us", **({"hop": f"{hop}us"} if hop else {})).sum(streams[topic].x)
        )

    features = {name: f3.Feature(name, value(name)) for name in names}
    models = [f3.Model("m", list(features.values()), on=streams["orders"])]
    return [
        *features.values(),
        *models,
        *([f3.Model("v", [features["visited"]], on=streams["visits"])] * with_visit_model),
    ]


@cache
def feature_set_with(names, with_visit_model=False):
    return feature_set_of(*definitions(names, with_visit_model=with_visit_model))


@dataclass
class Traffic:
    """Producers with every kind of bad habit. `partitions` is what Kafka has been sent, by topic."""

    draw: random.Random
    now: int
    partitions: dict
    sent: list = field(default_factory=list)

    def send(self, topic, time, partition=None, repeats=None):
        draw, own = self.draw, self.partitions[topic]
        partition = draw.randrange(len(own)) if partition is None else partition
        fields = repeats.fields if repeats else {"user": draw.choice(USERS), "x": float(draw.randrange(1, 1000))}
        if topic == "people":  # A key has one partition.
            partition = USERS.index(fields["user"]) % len(own)
        id = repeats.id if repeats else f"e{len(self.sent)}"
        deleted = topic == "people" and draw.random() < 0.1
        self.sent.append(Message(topic, time, fields, id, deleted, partition, len(own[partition]), self.now))
        own[partition].append(self.sent[-1])

    def act(self):
        draw, topic = self.draw, self.draw.choice(["orders", "orders", "visits"])
        habit = draw.choices(["live", "skewed", "upload", "replay", "row", "retry"], [12, 3, 1, 1, 4, 2])[0]
        if habit == "live":
            self.send(topic, self.now - draw.randrange(SECOND))
        elif habit == "skewed":
            skew = draw.choice([2 * SECOND, 59 * MINUTE, 9 * HOUR, -3 * MINUTE, -2 * HOUR])
            partition = draw.randrange(len(self.partitions[topic]))
            for number in range(draw.randint(1, 3)):
                self.send(topic, self.now + skew + number, partition)
        elif habit == "upload":
            for number in range(draw.randint(1, 4)):
                self.send(topic, self.now - DAY + number * MINUTE)
        elif habit == "replay":
            start = self.now - draw.choice([3 * HOUR, 5 * DAY])
            for partition in range(len(self.partitions[topic])):
                for number in range(3):
                    self.send(topic, start + number * 7 * MINUTE + partition, partition)
        elif habit == "row":
            self.send("people", (self.now - draw.choice([0, 0, HOUR, 9 * DAY]) - draw.randrange(HOUR)) // HOUR * HOUR)
        elif self.sent and (last := self.sent[-1]).topic != "people" and last.time > self.now - GRACE:
            self.send(last.topic, last.time, repeats=last)


class Simulation:
    """Workers that lag at random take the traffic into a journal, with releases in between."""

    def __init__(self, seed, releases=RELEASES):
        self.draw = draw = random.Random(seed)
        partitions = {topic: [[] for _ in range(draw.randint(1, 3))] for topic in ("orders", "visits", "people")}
        with_visit_model, choices = draw.random() < 0.5, random.Random(seed)
        self.journal = journal = Journal(feature_set_with(choices.choice(releases), with_visit_model), partitions)
        self.traffic = traffic = Traffic(draw, journal.clock_us, partitions)
        self.drained = []  # Offsets of the journal at which every partition had been read to its end for a while.
        self._first_left = {}
        if draw.random() < 0.3:
            self._lose_start(draw.choice(["orders", "visits"]))
        for _ in range(draw.randint(20, 45)):
            self._tick(draw.choice([1000, SECOND, MINUTE, 20 * MINUTE]))
            traffic.act()
            if (happening := draw.random()) < 0.5:
                self._read(draw.choice([*partitions]), most=draw.choice([1, 3, 100]))
            elif happening < 0.65:
                self._drain()
            elif happening < 0.7:
                journal.activate(feature_set_with(choices.choice(releases), with_visit_model))
        self._drain()

    def _tick(self, length):
        self.journal.clock_us = self.traffic.now = self.traffic.now + length

    def _lose_start(self, topic):
        for number in range(30):
            self._tick(3 * MINUTE)
            self.traffic.send(topic, self.traffic.now)
            if number == 14:
                self._first_left = {(topic, p): len(own) for p, own in enumerate(self.traffic.partitions[topic]) if own}

    def _read(self, topic, most=10**6):
        self._tick(1)
        journal, parts, lost = self.journal, [], {}
        for p, own in enumerate(journal.partitions[topic]):
            if most > 100 or self.draw.random() < 0.7:
                start = first = journal.written[topic, p]
                if (topic, p) in self._first_left:
                    first = lost[p] = self._first_left.pop((topic, p))
                end = journal.written[topic, p] = min(first + most, len(own))
                parts.append((p, start, end, end == len(own)))
                for message in own[first:end]:
                    message.read_at = self.traffic.now
        journal.live_from_us = self.traffic.now - MINUTE
        journal.ingest(topic, *parts, lost=lost)

    def _drain(self):
        for pause in (0, SECOND + 10):
            self._tick(pause)
            for topic in self.journal.partitions:
                self._read(topic)
        self.drained.append(len(self.journal.records))


def without_repeats(messages):
    first = {}
    for message in messages:
        first.setdefault(message.id, message)
    return list(first.values())


def right_value(name, trigger, arrived):
    """`arrived` has no repeats, and ends with the trigger."""
    own = [message for message in arrived if message.fields["user"] == trigger.fields["user"]]
    if name == "age":
        rows = [row for row in own if row.topic == "people" and row.time <= trigger.time]
        latest = max(rows, key=lambda row: (row.time, row.offset), default=None)
        return latest.fields["x"] if latest and not latest.deleted else math.nan
    topic, width, hop = WINDOWS[name]
    start = (trigger.time - width) // hop * hop if hop else trigger.time - width + 1
    return sum(one.fields["x"] for one in own if one.topic == topic and start <= one.time <= trigger.time)


def may_be_null(name, trigger, arrived, lost_until, now):
    """Only if the window reaches events that were lost, or if later events may have expired what it holds."""
    if name == "age":
        return False
    topic, width, hop = WINDOWS[name]
    latest = max((min(one.time, now) for one in arrived if one.topic == topic), default=-math.inf)
    return trigger.time < latest - GRACE or trigger.time - width - hop <= lost_until.get(topic, -math.inf)


def must_precede(message, trigger, partitions):
    """Whether the trigger has to see the message, wherever the merge puts events that are out of order."""

    def is_in_order(one):
        own = partitions[one.topic][one.partition]
        before = max((other.time for other in own[: one.offset]), default=-math.inf)
        is_contradicted = any(
            other.time < one.time and other.time >= earlier for other, earlier in _followers(own, one)
        )
        return before <= one.time <= one.sent_at and not is_contradicted

    if (message.topic, message.partition) == (trigger.topic, trigger.partition):
        return message.offset < trigger.offset
    if message.sent_at >= trigger.read_at:
        return False
    return message.topic == "people" or (message.time < trigger.time and is_in_order(message) and is_in_order(trigger))


def _followers(own, one):
    """The next event of its partition, with the time from which that casts doubt on this one's clock."""
    times = [other.time for other in own[: one.offset] if other.read_at < math.inf]
    agreed = max((min(pair) for pair in pairwise(times)), default=-math.inf)
    is_tidy = all(other.time <= other.sent_at for other in own[: one.offset + 2])
    following = own[one.offset + 1 :]
    count = 1 + len(list(takewhile(lambda other: other.time > other.sent_at, following)))  # Past those that are ahead.
    return [(other, agreed if is_tidy else -math.inf) for other in following[:count]]
