import json

import f3
from f3.artifacts.durations import HOUR_US
from f3.processor.clock import now_ms
from f3.processor.kafka import clients
from f3.processor.releases.commands.rollbacks import retire, rollback
from f3.processor.releases.commands.status import read_status
from tests.processor.releases.deployment import report

FAR_AHEAD = 10**6


def test_a_deployment_with_nothing_in_it_has_a_status_and_a_history(cli):
    assert "Nothing is published" in cli.run("status").stdout
    assert cli.run("history", "--json").stdout == "[]\n"


def test_a_release_is_warming_until_every_running_worker_serves_it(deployment):
    deployment.release(deployment.spend(name="old"), deployment.spend(name="slow"))
    offset = deployment.write(deployment.topics.artifacts, ("nothing", None))
    deployment.release(deployment.spend(name="new"))
    report(deployment, "ahead", FAR_AHEAD, warming=("slow@1",))
    report(deployment, "behind", offset)
    report(deployment, "dead", 0, at_ms=1)
    assert deployment.states() == {"old": "live", "slow": "warming", "new": "warming"}


def test_the_status_tells_why_recent_events_got_no_vector(deployment, cli):
    deployment.topics.ensure()
    producer = clients.producer(deployment.settings)
    producer.produce(deployment.topics.late, b"{}", headers={"f3.topic": "ads"}, timestamp=now_ms() - 7_200_000)
    for reason in ("unparseable", "no usable time\x1b"):
        producer.produce(deployment.topics.dead_letters, b"", headers={"f3.topic": "ads", "f3.reason": reason})
    producer.flush()
    [warning] = cli.run("status").stderr.splitlines()
    assert r"'ads' got no vector, being a dead letter (no usable time\x1b)" in warning


def test_the_status_shows_how_much_of_each_window_history_covers(deployment, cli):
    source = deployment.ads
    day = source.by("user").window("1d")
    features = {
        "hour": deployment.hour.count(),
        "day": day.count(),
        "spend": day.sum(source.price),
        "own": source.price,
    }
    deployment.release(*(f3.Feature(name, value) for name, value in features.items()))
    seen = {"first_us": 0, "latest_us": 12 * HOUR_US, "missing_until_us": {"price": 6 * HOUR_US - 1}}
    report(deployment, "only", FAR_AHEAD, sources={deployment.topic: seen})
    names = read_status(deployment.settings).names
    assert {name: (one.state, one.covered) for name, one in names.items()} == {
        "hour": ("live", 1.0),
        "day": ("live", 0.5),
        "spend": ("warming", 0.25),
        "own": ("live", None),
    }
    assert "null for 18h more" in names["spend"].reason
    rows = [line.split() for line in cli.run("status").stdout.splitlines()]
    assert [deployment.topic, "1d", "50%", "1"] in rows and ["only", "serving", "plan1", "1", "1", "0"] in rows


def test_a_record_written_by_hand_is_shown_as_set_aside_until_a_release_follows_it(deployment):
    deployment.release(deployment.spend())
    deployment.write(deployment.topics.artifacts, ("feature/spend@2", b"not JSON"))
    name_status = read_status(deployment.settings).names["spend"]
    assert (name_status.state, name_status.version) == ("set aside", 1) and "corrupt" in name_status.reason
    assert deployment.release(deployment.spend(2))["spend"].version == 3
    assert deployment.states() == {"spend": "live"}


def test_the_status_of_many_features_is_a_summary_that_shows_what_needs_attention(deployment, cli):
    features = [deployment.spend(number, f"f{number}") for number in range(300)]
    deployment.publish(deployment.model(*features), f3.Feature("[red]\x1b[2J", 1))
    text = cli.run("status").stdout
    assert text.startswith("Features served: 300. Models: 1. 301 live, 1 rejected.") and len(text.splitlines()) < 10
    assert r"[red]\x1b[2J" in text and "\x1b" not in text
    rows = cli.run("status", "f29?", "f7").stdout.splitlines()[1:]
    assert len(rows) == 11 and all("read by ranker (version 1)" in row for row in rows)
    assert json.loads(cli.run("status", "--json").stdout)["counts"] == {"live": 301, "rejected": 1}
    assert "did you mean 'ranker'?" in cli.run("status", "rankr", code=1).stderr


def test_the_status_shows_the_content_id_of_each_version_that_is_served(deployment, cli):
    deployment.release(deployment.spend(), deployment.spend(3, "gone"), deployment.model(deployment.spend()))
    deployment.release(deployment.spend(owner="growth"))
    retire(deployment.settings, "gone")
    latest = {one["name"]: one["content_id"] for one in json.loads(cli.run("history", "--json").stdout)}
    shown = {one["name"]: one["content_id"] for one in json.loads(cli.run("status", "--json").stdout)["names"]}
    assert shown == latest | {"gone": None}
    rows = [line.split()[:4] for line in cli.run("status").stdout.splitlines()]
    assert ["spend", "feature", "2", latest["spend"]] in rows and ["ranker", "model", "1", latest["ranker"]] in rows


def test_the_history_tells_what_each_version_changed(deployment, cli):
    deployment.release(deployment.spend(), deployment.model())
    deployment.release(deployment.spend(owner="growth"))
    deployment.release(deployment.spend(100, owner="growth"), accept_shift="cents")
    rollback(deployment.settings, "spend")
    retire(deployment.settings, "spend")
    entries = json.loads(cli.run("history", "spend", "--json").stdout)
    assert [(entry["version"], entry["change"], entry["accepted"]) for entry in entries] == [
        (1, "new", None),
        (2, "changed owner", None),
        (3, "changed computation", "cents"),
        (4, "rolled back to version 2", None),
        (5, "retired", None),
    ]
    assert "changed computation; shift accepted: cents" in cli.run("history", "-n", 3).stdout.splitlines()[1]
