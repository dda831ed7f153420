"""`f3 demo`, and `f3 generate` on real Kafka."""

import json
import re
import signal
import socket
import time

import pytest

from f3.artifacts.dsl.loading import load
from f3.cli import demo as demo_command
from f3.cli.demo import FEATURES
from f3.processor.consumer.reader import Reader
from f3.processor.demo import tour
from f3.processor.kafka import clients
from f3.processor.kafka.reading import Follower, read_all
from tests.support.processes import ROOT
from tests.support.waiting import wait_until


@pytest.fixture
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.mark.slow
def test_the_demo_serves_adds_a_feature_refuses_another_and_leaves_nothing(offline_cli, tmp_path, scratch):
    with socket.create_server(("127.0.0.1", 0)) as deployment:
        address = f"127.0.0.1:{deployment.getsockname()[1]}"
        elsewhere = {"F3_BOOTSTRAP_SERVERS": address, "F3_KAFKA__SECURITY_PROTOCOL": "ssl", "F3_NAMESPACE": "prod"}
        result = offline_cli.run("demo", env=elsewhere | {"TMPDIR": scratch}, timeout=240)
        deployment.setblocking(False)
        with pytest.raises(BlockingIOError):
            deployment.accept()
    text = result.stdout
    assert not result.stderr and not [*tmp_path.iterdir(), *scratch.iterdir()]
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= 80
    assert "released  spend_7d@1" in text and "spend.py:5: 'ad-events' has no field 'prise'" in text
    assert "kept once for 4 features" in text
    assert re.search(r"clicks_7d=[1-9].* spend_7d=[1-9].*\nAnswered in \d+ microseconds", text)
    assert re.search(r"([\d,]+) of them impressions, and \1 vectors", text)

    lines = [line.replace(",", "").split() for line in text.splitlines() if re.fullmatch(r"[\d,. ]*\d", line)]
    rows = [list(map(float, line)) for line in lines]
    assert (len(rows[0]), len(rows[-1])) == (5, 6)
    assert [row[4] for row in rows] == sorted({row[4] for row in rows})
    for _, _, clicks, ctr, impressions, *_ in rows:
        assert ctr == pytest.approx(clicks / impressions, abs=0.001)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_ends_quietly_and_leaves_nothing(offline_cli, scratch, number):
    demo = offline_cli.start("demo", env={"TMPDIR": scratch})
    demo.wait_for_log("vectors/s")
    demo.signal(number)
    assert demo.wait() == 128 + number
    assert "Traceback" not in demo.log and not list(scratch.iterdir())


def test_a_machine_that_trails_the_stream_and_outlasts_it_still_shows_every_row(monkeypatch, capsys):
    monkeypatch.setattr(tour, "MAX_STREAMED", 100)
    monkeypatch.setattr(tour, "TRICKLE_SECONDS", 0.03)
    monkeypatch.setattr(tour, "TRICKLES", 8000)
    monkeypatch.setattr(demo_command, "ROW_SECONDS", 0)
    read = Reader.read

    def read_and_fall_behind(*arguments, **options):
        batch = read(*arguments, **options)
        time.sleep(0.1)
        return batch

    with tour.start_tour() as running:
        running.publish(running.write("features.py", FEATURES))
        running.warm_up()
        running.start_stream()
        wait_until(lambda: running.traffic.sent["impression"] > 300)
        monkeypatch.setattr(Reader, "read", read_and_fall_behind)
        demo_command._watch(running, lambda names: True)
    assert len(re.findall(r"^[\d,. ]+$", capsys.readouterr().out, re.MULTILINE)) == demo_command.ROWS


def test_the_embedded_cluster_drops_nothing_even_of_a_longer_demo(monkeypatch):
    monkeypatch.setattr(tour, "RATE", 20_000)
    monkeypatch.setattr(tour, "TRICKLE_SECONDS", 0)
    monkeypatch.setattr(tour, "BURST", tour.BURST + 20_000)
    with tour.start_tour() as running:
        running.publish(running.write("features.py", FEATURES))
        running.warm_up()
        running.start_stream()
        list(running.read_until(lambda: not running.is_streaming))
        running.burst()
        settings = running.settings
        topics = clients.metadata(clients.admin(settings), settings).topics
        assert {"f3.journal", "f3.vectors.ranker", "ad-events"} <= topics.keys()
        for name in ("f3.journal", "f3.vectors.ranker", "ad-events"):
            for partition in topics[name].partitions:
                with Follower(settings, name, partition=partition) as follower:
                    assert follower.start_offset() == 0


def test_generated_events_fit_the_quickstart_and_keep_to_the_rate(cli, settings):
    topic, started_ms = f"{settings.namespace}-ads", time.time() * 1000
    for _ in range(2):
        result = cli.run("generate", "--topic", topic, "--rate", 1000, "--count", 500, "--users", 5, "--json")
        assert json.loads(result.stdout) == {"topic": topic, "sent": 500}
    events = [json.loads(record.value()) for record in read_all(settings, topic)]
    assert len({event["event_id"] for event in events}) == 1000
    assert started_ms <= events[0]["ts"] <= events[499]["ts"] - 400 <= time.time() * 1000
    [spec] = load([ROOT / "examples" / "quickstart.py"]).declared["ranker"]
    for event in events:
        assert {name: type(value).__name__ for name, value in event.items()} == spec.fields | {
            spec.time: "int",
            spec.id: "str",
        }
    assert {event["type"] for event in events} == {"click", "impression"}


def test_the_generator_stops_cleanly_on_sigterm(cli, settings):
    topic = f"{settings.namespace}-ads"
    generator = cli.start("generate", "--topic", topic)
    generator.wait_until(lambda: read_all(settings, topic))
    assert generator.stop() == 0
    assert f"Sent {len(read_all(settings, topic)):,} events" in generator.log


@pytest.mark.parametrize("option", [["--rate", "0"], ["--rate", "nan"], ["--topic", "a b"]])
def test_a_rate_or_a_topic_that_will_not_do_is_refused(cli, option):
    assert re.search("will not do|not a topic's name", cli.run("generate", *option, code=1).stderr)
