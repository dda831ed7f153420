"""Shadow runs see the windows that workers serve."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import f3
from f3.artifacts.graph.schema import TIME
from f3.processor.releases.checks import key_sample
from f3.processor.releases.checks.key_sample import KeySample, Lookups
from tests.processor.releases.deployment import FIELDS, START_MS, Deployment
from tests.support import serving

TAIL = 300


@pytest.fixture
def deployment(settings, new_topic, tmp_path):
    """With one partition, so that the topic's tail is exactly its last events."""
    return Deployment(settings.model_copy(update={"shadow_events": TAIL}), new_topic(1), tmp_path)


@pytest.fixture
def served(deployment):
    with serving.Deployment(deployment.settings, deployment.folder) as served:
        yield served


def spend(source, aggregate="mean"):
    window = source.by("user").window("1d")
    return f3.Feature("spend", window.mean(source.price) if aggregate == "mean" else window.quantile(source.price, 0.5))


def latest_means(served, events):
    found = served.vectors(len(events), "ranker")
    return np.mean([found[event["id"]]["spend"] for event in events[-TAIL:]])


def test_a_mean_that_becomes_a_median_is_compared_on_the_very_values_that_were_served(deployment, served):
    deployment.release(deployment.model(spend(deployment.ads)))
    events = deployment.send(6000, users=600)
    verdict = deployment.publish(spend(deployment.ads, "median"))["spend"]
    assert "only the end of" in verdict.reason

    served.start()
    served_mean = latest_means(served, events)
    verdict = deployment.publish(spend(deployment.ads, "median"))["spend"]
    [figures] = verdict.figures
    assert verdict.outcome == "rejected" and "too little" not in verdict.reason and figures.movement > 0.5
    assert (figures.rows, figures.mean[0]) == (TAIL, pytest.approx(served_mean, rel=1e-5))


def test_loaded_events_and_fields_that_were_read_again_are_part_of_the_history(deployment, served, cli):
    deployment.release(deployment.model(spend(deployment.ads)))
    events = deployment.send(3000, users=600, tip=2.0)
    served.start()
    served.vectors(len(events), "ranker")
    wider = deployment.source(FIELDS | {"tip": float})

    def tips(factor):
        return f3.Feature("tips", wider.by("user").window("1d").sum(wider.tip) * factor)

    deployment.release(f3.Model("tipping", [tips(1)], on=wider))
    served.until_serving("tipping@1")
    loaded = {"ts": [START_MS - 1000] * 600, "user": [f"u{user}" for user in range(600)], "tip": [50.0] * 600}
    pq.write_table(
        pa.table(loaded | {"id": loaded["user"], "ad": loaded["user"], "type": loaded["user"], "price": loaded["tip"]}),
        cli.folder / "old.parquet",
    )
    cli.run("load", "old.parquet", "--topic", deployment.topic, "--until", "2026-01-01T00:10:00Z")
    served.until(lambda: served.workers[0].progress().served.activation.loads)
    [figures] = deployment.publish(tips(100))["tips"].figures
    users = [event["user"] for event in events[600:]]  # The load replaces the first ten minutes.
    sums = [50 + 2 * users[: at + 1].count(users[at]) for at in range(len(users) - TAIL, len(users))]
    assert figures.mean[0] == pytest.approx(np.mean(sums), rel=1e-5)


@pytest.mark.parametrize(("room", "is_whole"), [(1 << 30, True), (150_000, True), (4000, False)])
def test_a_sample_has_every_event_that_its_triggers_look_up_or_says_that_it_has_not(monkeypatch, room, is_whole):
    monkeypatch.setattr(key_sample, "MAX_KEPT_BYTES", room)
    monkeypatch.setattr(key_sample, "FEWEST_SEEDS", 10)
    asks = f3.Source("asks", time="ts", fields={"user": int, "ads": [{"ad": int}]})
    views = f3.Source("views", time="ts", fields={"user": int, "ad": int})
    features = [f3.Feature(key, views.by(key).window("10s").count()).compile() for key in ("user", "ad")]
    model = f3.Model("m", on=asks, each=asks.ads).compile()
    draw, times = np.random.default_rng(1), np.arange(30_000) * 1000
    all_views = pa.table({TIME: times} | {key: draw.integers(0, 2000, len(times)) for key in ("user", "ad")})
    ads = draw.integers(0, 2000, (3000, 2)).tolist()
    all_asks = pa.table({TIME: times[::10], "user": draw.integers(0, 2000, 3000), "ads[].ad": ads})

    sample = KeySample(Lookups.of(features, model, asks._spec), "asks", all_asks[-400:], 400)
    for start in range(0, len(times), 1000):
        sample.add("views", all_views.slice(start, 1000))
        sample.add("asks", all_asks.slice(start // 10, 100))
    kept = sample.tables()
    triggers = kept["asks"].filter(sample.triggers(kept["asks"])).to_pylist()
    assert sum(table.nbytes for table in kept.values()) <= room and len(kept["views"]) < len(times) / 2
    assert ("views" not in sample.dropped_until_us) == is_whole and len(triggers) >= 10
    for ask in triggers if is_whole else ():
        looked_up = np.isin(all_views["ad"], ask["ads[].ad"]) | (all_views["user"].to_numpy() == ask["user"])
        seen = times[looked_up & (times > ask[TIME] - 10**7) & (times <= ask[TIME])]
        assert np.isin(seen, kept["views"][TIME]).all()
