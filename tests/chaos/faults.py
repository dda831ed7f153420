"""What is done to the workers, the brokers and the plan."""

import itertools
import re
import shutil
import signal
import time
from contextlib import contextmanager

import f3
from f3.processor.releases.commands.rollbacks import retire

WORKERS = 3
# Longer than a broker's session, so that a lone one that has just come back ends no transaction: see below.
BROKER_PROPERTIES = {"transaction.abort.timed.out.transaction.cleanup.interval.ms": 5500}
ELECTION_SECONDS = 10
# All that a worker logs if the broker is away when it starts, or goes away during one of its first requests.
NO_BROKER = re.compile(r"f3: (cannot reach Kafka|could not .+ on Kafka) at ")
# How often each comes, in a deck that is shuffled whenever it runs out.
DECK = {"kill": 3, "freeze": 4, "wipe": 2, "join_or_leave": 3, "restart": 1, "restart_broker": 1, "change_plan": 4}


class Faults:
    def __init__(self, draw, deployment, cli, brokers, workload, env):
        self._draw, self._deployment, self._cli, self._brokers = draw, deployment, cli, brokers
        self._workload, self._env = workload, env
        self._numbers = itertools.count()
        self._added = {}  # Names of the features that come and go, by kind.
        self._thaw_at = {}  # By process.
        self._leaving = []
        self._broker_restarted_at, self.client_crashes = -ELECTION_SECONDS, 0
        self.workers = {}  # By state folder.
        for _ in range(WORKERS):
            self._start(f"state-{next(self._numbers)}")

    @property
    def added(self):
        return set(self._added.values())

    def deal(self):
        """Names of faults, each kind within the first few."""
        deck = list(DECK)
        while True:
            yield from self._draw.sample(deck, len(deck))
            deck = [name for name, count in DECK.items() for _ in range(count)]

    def tend(self):
        """Wakes the frozen workers whose time has come, and fails if any has ended by itself or badly."""
        for process in [process for process, at in self._thaw_at.items() if time.monotonic() > at]:
            self._thaw(process)
        for state, process in list(self.workers.items()):
            if process.alive:
                continue
            # librdkafka can crash on a reply from a broker that is electing leaders (its issue 5280).
            is_electing = time.monotonic() < self._broker_restarted_at + ELECTION_SECONDS
            is_client_crash = is_electing and process.wait() == -signal.SIGSEGV
            found_no_broker = is_electing and NO_BROKER.match(process.log)
            assert is_client_crash or found_no_broker, _ending(process)
            self.client_crashes += is_client_crash
            self._start(state)
        for process in self._leaving:
            assert process.alive or process.wait() == 0, _ending(process)

    def kill(self):
        state = self._pick()
        self.workers[state].kill()
        self._start(state)

    def wipe(self):
        state = self._pick()
        self.workers[state].kill()
        shutil.rmtree(self._cli.folder / state, ignore_errors=True)
        self._start(state)

    def freeze(self):
        """For longer than the session timeout, and half the time longer than the transaction timeout too."""
        process = self.workers[self._pick()]
        process.signal(signal.SIGSTOP)
        self._thaw_at[process] = time.monotonic() + self._draw.choice([3.6, 6.0])

    def join_or_leave(self):
        if len(self.workers) + self._draw.choice([0, 1]) > WORKERS:
            self._terminate(self._pick())
        else:
            self._start(f"state-{next(self._numbers)}")

    def restart(self):
        state = self._pick()
        self._terminate(state).wait()
        self._start(state)

    def restart_broker(self):
        """Of several, the leader of the journal or of a partition of vectors."""
        topics = self._deployment.topics
        topic = self._draw.choice([topics.journal, topics.journal, topics.vectors("ranker")])
        leader = self._deployment.admin.list_topics(topic, timeout=60).topics[topic].partitions[0].leader
        if len(self._brokers) > 1:
            broker = self._brokers[leader - 1]
            broker.kill()
            time.sleep(6)  # So that another takes over.
        else:
            broker = self._brokers[0]
            with self._no_transaction_ending():
                broker.kill()
        broker.start()
        self._deployment.until(self._is_replicated)
        self._broker_restarted_at = time.monotonic()

    def change_plan(self):
        kind = self._draw.choice(self._workload.passing)
        if kind in self._added:
            retire(self._deployment.settings, self._added.pop(kind))
        else:
            self._added[kind] = f"{kind}{next(self._numbers)}"
            self._deployment.publish(f3.Feature(self._added[kind], self._workload.kinds[kind]))

    @contextmanager
    def _no_transaction_ending(self):
        """Kafka 4.3 drops the markers of one that ends while its partitions have no leader, and it hangs for good."""
        running = [process for process in self._cli.processes if process not in self._thaw_at]
        for process in running:
            process.signal(signal.SIGSTOP)
        time.sleep(1)
        yield
        for process in running:
            process.signal(signal.SIGCONT)

    def _is_replicated(self):
        time.sleep(0.2)
        topics = self._deployment.admin.list_topics(timeout=60).topics.values()
        return all(len(p.isrs) == len(p.replicas) and p.leader >= 0 for t in topics for p in t.partitions.values())

    def _pick(self):
        return self._draw.choice(sorted(self.workers))

    def _start(self, state):
        self.workers[state] = self._deployment.spawn(self._cli, state, env=self._env)

    def _thaw(self, process):
        process.signal(signal.SIGCONT)
        self._thaw_at.pop(process, None)

    def _terminate(self, state):
        process = self.workers.pop(state)
        self._thaw(process)
        process.wait_for_log("has its metrics at", 120)  # Until then it has no handler, and nothing to drain.
        process.signal(signal.SIGTERM)
        self._leaving.append(process)
        return process


def _ending(process):
    return f"a worker exited with {process.wait()}; {process.log_path} ends:\n{process.log[-3000:]}"
