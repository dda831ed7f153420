"""Three workers serve twelve partitions while faults come one after another."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from threading import Event, Lock

from confluent_kafka.admin import OffsetSpec

from f3.artifacts.graph.schema import ID
from f3.processor.journal.reading import JournalReader
from f3.processor.journal.sequencer import Sequencer
from f3.processor.kafka.reading import read_all
from tests.chaos.faults import BROKER_PROPERTIES, Faults
from tests.chaos.workload import HISTORY, Workload
from tests.support.brokers import cluster, fresh_settings
from tests.support.processes import Commands
from tests.support.serving import Deployment
from tests.support.waiting import wait_until

MODELS = ("ranker", "all")
BACKLOG = 8_000
RECOVERY_SECONDS = 240
LOGGED = {
    "aborts": "abandoned a transaction",
    "snapshot restores": "restored from the snapshot",
    "rebuilds": "rebuilding the state",
    "warm-ups": " stores of ",
}


@dataclass
class Outcome:
    faults: Counter
    events: int
    out_of_order: int
    layouts: int
    trimmed_records: int
    logged: dict
    client_crashes: int
    seconds: int

    def __str__(self):
        return (
            f"After {self.faults.total()} faults in {self.seconds} s, each of {self.events:,} events has exactly one "
            f"vector in each of {len(MODELS)} models, with the right values.\nFaults: {dict(self.faults)}\n"
            f"Workers that librdkafka crashed as a broker came back, and that were restarted: {self.client_crashes}.\n"
            f"Workers logged: {self.logged}\nLayouts served: {self.layouts}. Journal records trimmed: "
            f"{self.trimmed_records:,}. Events merged out of time order: {self.out_of_order}."
        )


def run(folder, seed, faults, brokers=1, shard_key=False, rate=200):
    began, draw, dealt = time.monotonic(), random.Random(seed), Counter()
    with ExitStack() as stack:
        nodes = stack.enter_context(cluster(folder, brokers, BROKER_PROPERTIES if brokers == 1 else {}))
        settings = fresh_settings(",".join(node.address for node in nodes))
        deployment = stack.enter_context(Deployment(settings, folder))
        workload = Workload(deployment.create("ads", 12), seed)
        deployment.topics.ensure()
        deployment.topics.ensure(*map(deployment.topics.vectors, MODELS))
        deployment.publish(*(workload.features[kind] for kind in workload.lasting), *workload.models())
        deployment.send(workload.events(BACKLOG))
        cli = Commands(folder, settings)
        stack.callback(lambda: [process.kill() for process in cli.processes])
        env = {"F3_HISTORY": HISTORY, "F3_SNAPSHOT_EVERY_SECONDS": 2, "F3_TRIM_EVERY_SECONDS": 3}
        injector = Faults(draw, deployment, cli, nodes, workload, env | {"F3_SHARD_KEY": "user" * shard_key})
        stream = stack.enter_context(Stream(deployment, workload, rate))

        def carry_on(condition):
            def met():
                injector.tend()
                stream.check()
                return condition()

            wait_until(met, RECOVERY_SECONDS, lambda: f"{len(workload.sent)} vectors, of which {stream.served} came")

        def recover():
            sent = len(workload.sent)
            carry_on(lambda: stream.served >= sent)

        def rest(seconds):
            until = time.monotonic() + seconds
            carry_on(lambda: time.monotonic() > until)

        recover()
        for name in islice(injector.deal(), faults):
            dealt[name] += 1
            print(f"{time.strftime('%X')} fault {dealt.total()}: {name}, at {stream.served:,} vectors", flush=True)
            with stream.readers_paused() if name == "restart_broker" else nullcontext():
                getattr(injector, name)()
            rest(draw.uniform(0.1, 1.5))
            if draw.random() < 0.5:  # Otherwise the next one strikes in the middle of the recovery.
                recover()
        carry_on(lambda: injector.added <= stream.latest_names)
        stream.stop_sending()
        recover()
        rest(7)  # For a frozen worker to wake, and for any second vector to show.
        carry_on(lambda: set(stream.order) >= workload.sent.keys())
        stream.close()

        for topic in (deployment.topics.late, deployment.topics.dead_letters):
            assert not read_all(settings, topic)
        vectors = {model: deployment.collector(model).found for model in MODELS}
        logs = "".join(process.log for process in cli.processes)
        assert "Traceback" not in logs
        return Outcome(
            faults=dealt,
            events=len(workload.sent),
            out_of_order=workload.check(stream.order, vectors),
            layouts=len({vector.names for vector in vectors["all"].values()}),
            trimmed_records=deployment.journal_span()[0],
            logged={name: logs.count(text) for name, text in LOGGED.items()},
            client_crashes=injector.client_crashes,
            seconds=round(time.monotonic() - began),
        )


class Stream(ExitStack):
    """Threads that send events, collect their vectors, and note the journal's order before it is trimmed."""

    def __init__(self, deployment, workload, rate):
        super().__init__()
        self._deployment, self._workload, self._rate = deployment, workload, rate
        self._collectors = [deployment.collector(model) for model in MODELS]
        self._reading = {collector: Lock() for collector in self._collectors}
        self._enough, self._done = Event(), Event()
        self.order = []
        self.callback(self.check)
        threads = self.enter_context(ThreadPoolExecutor(4))
        self.callback(self._done.set)
        self.callback(self._enough.set)
        self._sending = threads.submit(self._send)
        self._running = [self._sending, threads.submit(self._follow)]
        self._running += [threads.submit(self._collect, collector) for collector in self._collectors]

    @property
    def served(self):
        return min(len(collector.found) for collector in self._collectors)

    @property
    def latest_names(self):
        """Of the model that reads every feature."""
        return set(list(self._collectors[MODELS.index("all")].found.values())[-1].names)

    def check(self):
        for future in self._running:
            if future.done():
                future.result()

    def stop_sending(self):
        self._enough.set()
        self._sending.result()

    @contextmanager
    def readers_paused(self):
        """Until their partitions have leaders again. The crash that workers are restarted for would end the run."""
        with ExitStack() as stack:
            partitions = []
            for collector in self._collectors:
                stack.enter_context(self._reading[collector])
                consumer = collector.reader._consumer
                partitions += (own := consumer.assignment())
                consumer.pause(own)
                stack.callback(consumer.resume, own)
            yield
            ends = dict.fromkeys(partitions, OffsetSpec.latest())
            admin = self._deployment.admin
            wait_until(
                lambda: not any(reply.exception() for reply in admin.list_offsets(ends, request_timeout=5).values())
            )

    def _send(self):
        while not self._enough.wait(0.1):
            self._deployment.send(self._workload.events(self._rate // 10))

    def _collect(self, collector):
        while not self._done.wait(0.05):
            with self._reading[collector]:
                collector.read()

    def _follow(self):
        with JournalReader(self._deployment.settings, Sequencer()) as reader:
            while not self._done.wait(0 if reader.has_more else 0.05):
                for micro_batch in reader.micro_batches(0.05):
                    self.order += [
                        id for events in micro_batch.by_topic.values() for id in events.table[ID].to_pylist()
                    ]
