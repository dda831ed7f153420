"""Releases while a real worker serves a stream that never pauses."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

import f3
from f3.processor.kafka import clients
from tests.processor.releases.deployment import start_service
from tests.support.vectors import read_events

# By a phrase of the reason that each should be given. `i` makes each of five a feature of its own.
BROKEN = {
    "has no field 'prise'": "f3.Feature(NAME, hour.sum(ads.prise) + i)",
    "cannot take the str field": "f3.Feature(NAME, hour.sum(ads.type) + i)",
    "&": "f3.Feature(NAME, hour.count(where=ads.price > i and ads.price < 9))",
    "is not a duration": "f3.Feature(NAME, ads.by('user').window('a while').count() + i)",
    "up to 128 letters": "f3.Feature(NAME + '!', hour.count() + i)",
    "also defined, differently": "f3.Feature(NAME, hour.count() + i), f3.Feature(NAME, hour.count() - 9)",
    "is registered as float": "f3.Feature(NAME, declared(price=int).price + i)",
    "is declared as float": "f3.Feature(NAME, declared(note=float).note + i)",
    "'ts' is missing": "f3.Feature(NAME, f3.Source(TIMELESS, time='ts', fields={'size': int}).size + i)",
    "simplify it": "f3.Feature(NAME, sum(ads.by('user').window(f'{m}m').distinct(ads.ad) for m in range(1, 50)) + i)",
}


@contextmanager
def traffic(deployment):
    """Yields the events sent so far, and sends about 1,000 more each second."""
    events, stop = deployment.send(500, note="text"), Event()

    def keep_sending():
        while not stop.wait(0.02):
            events.extend(deployment.send(20, note="text"))

    with ThreadPoolExecutor(1) as thread:
        sender = thread.submit(keep_sending)
        try:
            yield events
        finally:
            stop.set()
            sender.result()


def hourly_spend(events):
    """By event id."""
    windows, spend = {}, {}
    for event in events:
        window = [old for old in windows.get(event["user"], []) if old["ts"] > event["ts"] - 3_600_000]
        windows[event["user"]] = [*window, event]
        spend[event["id"]] = event["price"] + sum(old["price"] for old in window)
    return spend


def start_worker(cli):
    worker = cli.start("worker", "--metrics-port", 0)
    worker.wait_for_log("serving plan", timeout=300)  # The first start compiles the kernels.
    return worker


def await_vector(deployment, worker, model, label):
    """Until one has been served with this version of a feature."""
    with f3.Reader(model, settings=deployment.settings) as reader:
        worker.wait_until(lambda: (batch := reader.read(timeout=0.05)) and label in batch.layout.features)


def all_live(deployment, *names):
    states = deployment.states()
    return all(states[name] == "live" for name in names)


def test_of_1000_features_950_go_live_and_50_have_their_own_reasons_with_no_gap_in_the_vectors(
    deployment, cli, new_topic
):
    timeless, producer = new_topic(), clients.producer(deployment.settings)
    producer.produce(timeless, b'{"size": 1}')
    producer.flush()
    lines = [
        f"TIMELESS = {timeless!r}",
        f"declared = lambda **fields: f3.Source({deployment.topic!r}, time='ts', id='id', fields=fields)",
        "for i in range(950): f3.Feature(f'good{i}', ads.by('user').window(f'{i % 10 + 1}h').sum(ads.price) + i)",
    ]
    for way, code in enumerate(BROKEN.values()):
        lines.append(f"for i in range(5): NAME = f'bad{way}_{{i}}'; {code}")
    path = deployment.file("\n".join(lines))
    deployment.release(deployment.spend(), deployment.model(name="all", key="user"))
    worker = start_worker(cli)

    with traffic(deployment) as events:
        await_vector(deployment, worker, "all", "spend@1")
        verdicts = json.loads(cli.run("publish", path, "--json", code=1).stdout)["verdicts"]
        worker.wait_until(lambda: all_live(deployment, *(f"good{i}" for i in range(950))))
        sent = len(events)
        worker.wait_until(lambda: len(events) > sent + 100)

    assert Counter(verdict["outcome"] for verdict in verdicts) == {"released": 950, "rejected": 50}
    for verdict in (verdict for verdict in verdicts if verdict["outcome"] == "rejected"):
        assert list(BROKEN)[int(verdict["name"][3])] in verdict["reason"], verdict
    assert Counter(deployment.states().values()) == {"live": 952, "rejected": 50}
    with f3.Reader("all", settings=deployment.settings) as reader:
        batches = read_events(reader, len(events))
    assert sorted(id for batch in batches for id in batch.ids) == sorted(event["id"] for event in events)
    assert {1, 951} <= {len(batch.names) for batch in batches}
    expected = hourly_spend(events)
    for batch in batches:
        spend = [expected[id] for id in batch.ids]
        assert batch["spend"] == pytest.approx(spend, rel=1e-5)
        if "good0" in batch.names:
            assert batch["good0"] == pytest.approx(spend, rel=1e-5)


def test_every_event_after_a_rollback_returns_is_served_by_the_restored_version(deployment, cli):
    dollars, cents = (deployment.model(deployment.spend(factor), key="user") for factor in (1, 100))
    deployment.release(dollars)
    worker = start_worker(cli)
    start_service(cli)
    with traffic(deployment) as events:
        assert deployment.publish(cents)["spend"].outcome == "rejected"
        assert deployment.release(cents, accept_shift="a bad idea")["spend"].version == 2
        worker.wait_until(lambda: all_live(deployment, "spend", "ranker"))
        await_vector(deployment, worker, "ranker", "spend@2")
        assert "workers that have switched: 1" in cli.run("rollback", "spend").stdout
        rolled_back_at = len(events) + 20  # One send may be under way.
        worker.wait_until(lambda: len(events) > rolled_back_at + 100)

    with f3.Reader("ranker", settings=deployment.settings) as reader:
        batches = read_events(reader, len(events))
    expected, labels = hourly_spend(events), {}
    for batch in batches:
        [label] = batch.layout.features
        factor = 100 if label == "spend@2" else 1
        assert batch["spend"] == pytest.approx([factor * expected[id] for id in batch.ids], rel=1e-5)
        labels |= dict.fromkeys(batch.ids, label)
    assert len(labels) == len(events) and {"spend@2", "spend@3"} <= set(labels.values())
    assert {labels[event["id"]] for event in events[rolled_back_at:]} == {"spend@3"}
