"""One namespace with one source topic, and short ways to publish to it and look at it."""

import itertools
import random

import orjson

import f3
from f3.artifacts.dsl.loading import compile_all
from f3.processor.catalogue.follower import read_catalogue
from f3.processor.clock import now_ms
from f3.processor.kafka import clients
from f3.processor.kafka.reading import read_all
from f3.processor.kafka.topics import Topics
from f3.processor.kafka.writing import write
from f3.processor.releases.commands.publishing import publish
from f3.processor.releases.commands.status import read_status
from f3.processor.reports import WorkerReport
from tests.support.waiting import PATIENCE_SECONDS

FIELDS = {"user": str, "ad": str, "type": str, "price": float}
START_MS = 1_767_225_600_000
# A killed service is missed after 1.5 s, and its open transaction ends after 2.
IMPATIENT = {"F3_KAFKA__SESSION_TIMEOUT_MS": 1500, "F3_KAFKA__TRANSACTION_TIMEOUT_MS": 2000}


class Deployment:
    def __init__(self, settings, topic, folder):
        self.settings, self.topic, self.folder = settings, topic, folder
        self.topics = Topics(settings)
        self.ads = self.source()
        self.hour = self.ads.by("user").window("1h")
        self._numbers = itertools.count()
        self._random = random.Random(1)
        self._producer = clients.producer(settings)

    def source(self, fields=FIELDS, **others):
        return f3.Source(self.topic, **{"time": "ts", "id": "id", "fields": fields} | others)

    def spend(self, factor=1, name="spend", **about):
        """Each factor makes another computation. Those within 1% of each other pass a shadow run."""
        return f3.Feature(name, self.hour.sum(self.ads.price) * factor, **about)

    def model(self, *features, name="ranker", **others):
        return f3.Model(name, features or None, on=self.ads, **others)

    def file(self, body, name="features.py"):
        path = self.folder / name
        fields = ", ".join(f"{field!r}: {kind.__name__}" for field, kind in FIELDS.items())
        source = f"ads = f3.Source({self.topic!r}, time='ts', id='id', fields={{{fields}}})"
        path.write_text(f"import f3\n{source}\nhour = ads.by('user').window('1h')\n{body}\n")
        return path

    def send(self, count, users=20, **overrides):
        """Events a second apart, with ids that count up. Returns them."""
        events = [self._event(next(self._numbers), users) | overrides for _ in range(count)]
        for event in events:
            self._producer.produce(self.topic, orjson.dumps(event), event["user"])
        assert not self._producer.flush(PATIENCE_SECONDS)
        return events

    def _event(self, number, users):
        return {
            "id": f"e{number}",
            "ts": START_MS + 1000 * number,
            "user": f"u{self._random.randrange(users)}",
            "ad": f"a{self._random.randrange(20)}",
            "type": "click" if self._random.random() < 0.2 else "impression",
            "price": round(self._random.lognormvariate(0, 1), 2),
        }

    def publish(self, *definitions, settings=None, **options):
        """The verdicts by name."""
        verdicts = publish(settings or self.settings, compile_all(definitions), **options)
        by_name = {verdict.name: verdict for verdict in verdicts}
        assert len(by_name) == len(verdicts)
        return by_name

    def release(self, *definitions, **options):
        verdicts = self.publish(*definitions, **options)
        assert all(verdict.ok for verdict in verdicts.values()), verdicts
        return verdicts

    def catalogue(self):
        return read_catalogue(self.settings)

    def feature_set(self):
        feature_set, set_aside = self.catalogue().resolve()
        assert not set_aside
        return feature_set

    def live(self):
        return {name: feature.version for name, feature in self.feature_set().live.items()}

    def pins(self, model="ranker"):
        return list(self.feature_set().models[model].features)

    def states(self):
        return {name: name_status.state for name, name_status in read_status(self.settings).names.items()}

    def keys(self, topic):
        """Of its committed records, in order."""
        return [record.key().decode() for record in read_all(self.settings, topic)]

    def write(self, topic, *records):
        self.topics.ensure(topic)
        return write(self._producer, self.settings, topic, records)


def outcomes(verdicts):
    return {name: verdict.outcome for name, verdict in verdicts.items()}


def start_service(cli, *arguments, ready="working the queue", env=None):
    service = cli.start("release", *arguments, env=IMPATIENT | (env or {}))
    service.wait_for_log(ready)
    return service


def report(deployment, worker, catalogue_offset, **others):
    """Writes what a worker would say about itself. It is dated ahead, as no later report will keep it fresh."""
    at_ms = now_ms() + 1000 * PATIENCE_SECONDS
    usual = {"at_ms": at_ms, "phase": "serving", "plan": "plan1", "features": 1, "shards": (0,), "lag_events": 0}
    said = WorkerReport(worker=worker, catalogue_offset=catalogue_offset, **usual | {"sources": {}} | others)
    deployment.write(deployment.topics.status, (worker, said.model_dump_json().encode()))
